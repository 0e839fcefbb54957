cmake_minimum_required(VERSION 3.25)
project(torch_tpu LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
set(CMAKE_INSTALL_RPATH "$ORIGIN;$ORIGIN/../torch/lib")
add_compile_options(-Wall -fno-semantic-interposition -fvisibility-inlines-hidden)
# The disk cache tells builds apart by their first bytes.
add_link_options(-Wl,--build-id)

option(TORCH_TPU_ALLOW_UNOPTIMIZED "Allow a build that is many times slower" OFF)
if(NOT CMAKE_BUILD_TYPE MATCHES "^(Release|RelWithDebInfo)$" AND NOT TORCH_TPU_ALLOW_UNOPTIMIZED)
  message(FATAL_ERROR "The build type is '${CMAKE_BUILD_TYPE}', which is not optimised. Use Release, "
    "or allow it with -DTORCH_TPU_ALLOW_UNOPTIMIZED=ON (for pip, "
    "-C cmake.define.TORCH_TPU_ALLOW_UNOPTIMIZED=ON)")
endif()

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)

# Finds a build dependency without importing it.
function(find_python_package variable name)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c
      "import importlib.util as u; print(list(u.find_spec('${name}').submodule_search_locations)[0])"
    OUTPUT_VARIABLE directory OUTPUT_STRIP_TRAILING_WHITESPACE RESULT_VARIABLE status ERROR_QUIET)
  if(NOT status EQUAL 0)
    message(FATAL_ERROR "The build needs the Python package ${name}; see build-system in pyproject.toml")
  endif()
  set(${variable} "${directory}" PARENT_SCOPE)
endfunction()

find_python_package(JAXLIB jaxlib)
find_python_package(CPU_PLUGIN xla_plugins.xla_cpu_pjrt)

# The core knows nothing of torch.
file(GLOB_RECURSE CORE_SOURCES CONFIGURE_DEPENDS RELATIVE "${PROJECT_SOURCE_DIR}" csrc/*.cc)
list(FILTER CORE_SOURCES EXCLUDE REGEX "^csrc/(torch|platform/cpu/kernels)/")
add_library(torch_tpu_core SHARED ${CORE_SOURCES})
target_include_directories(torch_tpu_core PUBLIC csrc)
target_include_directories(torch_tpu_core SYSTEM PUBLIC "${CPU_PLUGIN}/include")
target_link_libraries(torch_tpu_core PRIVATE ${CMAKE_DL_LIBS})
target_precompile_headers(torch_tpu_core PRIVATE <algorithm> <chrono> <cmath> <filesystem>
  <deque> <fstream> <functional> <future> <list> <map> <memory> <mutex> <optional> <ranges> <set> <span>
  <sstream> <thread> <unordered_map> <unordered_set> <variant> <vector>)

function(add_kernels name sources)
  file(GLOB files CONFIGURE_DEPENDS ${sources})
  add_library(${name} OBJECT ${files})
  set_target_properties(${name} PROPERTIES POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden)
  target_compile_options(${name} PRIVATE -ffp-contract=fast -Wno-psabi ${ARGN})
  target_compile_definitions(${name} PRIVATE TPU_ISA=${name})
  target_include_directories(${name} SYSTEM PRIVATE "${JAXLIB}/include")
  target_link_libraries(${name} PRIVATE torch_tpu_core)
  set(KERNELS ${KERNELS} $<TARGET_OBJECTS:${name}> PARENT_SCOPE)
endfunction()

# Of an inline function, the linker keeps the first copy. So the newest instruction set comes last.
add_kernels(cpu_kernels csrc/platform/cpu/kernels/*.cc)
add_kernels(portable csrc/platform/cpu/kernels/vector/*.cc)
if(CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
  add_kernels(avx2 csrc/platform/cpu/kernels/vector/*.cc -mavx2 -mfma)
  add_kernels(avx512 csrc/platform/cpu/kernels/vector/*.cc -mfma -mavx512bw -mavx512vl -mavx512dq)
endif()

file(GLOB_RECURSE LAYER_SOURCES CONFIGURE_DEPENDS csrc/torch/*.cc)

# Torch's C++ interface changes with each release, so each gets a module that bears its version.
function(add_layer torch)
  if(NOT EXISTS "${torch}/version.py")
    message(FATAL_ERROR "Expected the folder of the package torch, but got ${torch}")
  endif()
  file(STRINGS "${torch}/version.py" line REGEX "^__version__")
  string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" version "${line}")
  string(REPLACE "." "_" name "_C.${version}")
  python_add_library(${name} MODULE WITH_SOABI ${LAYER_SOURCES})
  set_target_properties(${name} PROPERTIES CXX_VISIBILITY_PRESET hidden)
  target_compile_definitions(${name} PRIVATE TPU_MODULE=${name})
  target_include_directories(${name} SYSTEM PRIVATE "${torch}/include" "${torch}/include/kineto")
  target_precompile_headers(${name} PRIVATE <ATen/core/Tensor.h> <ATen/core/ivalue.h>
    <ATen/TensorIterator.h> <ATen/core/dispatch/Dispatcher.h> <torch/library.h>)
  # Torch is linked by path: its own CMake package demands the CUDA toolkit if it was built for CUDA.
  target_link_directories(${name} PRIVATE "${torch}/lib")
  target_link_libraries(${name} PRIVATE ${KERNELS} torch_tpu_core c10 torch_cpu torch_python)
  install(TARGETS ${name} LIBRARY DESTINATION torch_tpu)
endfunction()

# The folders of the torch packages to build for, as in PATH. tools/package_metadata.py reads it too.
string(REPLACE ":" ";" TORCHES "$ENV{BUILD_FOR_TORCH}")
if(NOT TORCHES)
  find_python_package(TORCHES torch)
endif()
foreach(torch IN LISTS TORCHES)
  add_layer("${torch}")
endforeach()

install(TARGETS torch_tpu_core LIBRARY DESTINATION torch_tpu)

option(TORCH_TPU_TESTS "Build what tests/native holds" OFF)
if(TORCH_TPU_TESTS)
  foreach(plugin strict_plugin recording_plugin posing_plugin)
    add_library(${plugin} MODULE tests/native/${plugin}.cc)
    target_include_directories(${plugin} PRIVATE csrc)
    target_include_directories(${plugin} SYSTEM PRIVATE "${CPU_PLUGIN}/include")
  endforeach()
  target_link_libraries(posing_plugin PRIVATE torch_tpu_core)
  file(GLOB TEST_SOURCES CONFIGURE_DEPENDS tests/native/*_test.cc)
  add_executable(core_test tests/native/testing.cc csrc/platform/cpu/kernels/parallel.cc ${TEST_SOURCES})
  target_link_libraries(core_test PRIVATE torch_tpu_core)
  # Optimising these would take longer than running them.
  foreach(target strict_plugin posing_plugin core_test)
    target_compile_options(${target} PRIVATE -O0)
    target_compile_definitions(${target} PRIVATE CPU_PLUGIN="${CPU_PLUGIN}/xla_cpu_pjrt.so")
  endforeach()
endif()
