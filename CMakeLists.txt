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

find_python_package(TORCH torch)
find_python_package(JAXLIB jaxlib)
find_python_package(CPU_PLUGIN xla_plugins.xla_cpu_pjrt)

# The core knows nothing of torch.
file(GLOB CORE_SOURCES CONFIGURE_DEPENDS csrc/pjrt/*.cc csrc/ir/*.cc csrc/target/*.cc csrc/runtime/*.cc)
add_library(torch_tpu_core SHARED ${CORE_SOURCES})
target_include_directories(torch_tpu_core PUBLIC csrc)
target_include_directories(torch_tpu_core SYSTEM PUBLIC "${CPU_PLUGIN}/include")
target_link_libraries(torch_tpu_core PRIVATE ${CMAKE_DL_LIBS})

file(GLOB KERNEL_SOURCES CONFIGURE_DEPENDS csrc/cpu_kernels/*.cc)
add_library(cpu_kernels OBJECT ${KERNEL_SOURCES})
set_target_properties(cpu_kernels PROPERTIES POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden)
target_compile_options(cpu_kernels PRIVATE -O3 -ffp-contract=fast -Wno-psabi)
target_include_directories(cpu_kernels SYSTEM PRIVATE "${JAXLIB}/include" "${TORCH}/include")
target_link_libraries(cpu_kernels PRIVATE torch_tpu_core)

# Torch is linked by path: its own CMake package demands the CUDA toolkit if it was built for CUDA.
file(GLOB TORCH_SOURCES CONFIGURE_DEPENDS csrc/device/*.cc csrc/ops/*.cc csrc/distributed/*.cc
  csrc/python/*.cc)
python_add_library(_C MODULE WITH_SOABI ${TORCH_SOURCES})
set_target_properties(_C PROPERTIES CXX_VISIBILITY_PRESET hidden)
target_include_directories(_C SYSTEM PRIVATE "${TORCH}/include")
target_precompile_headers(_C PRIVATE <ATen/core/Tensor.h> <ATen/core/ivalue.h> <ATen/TensorIterator.h>)
target_link_directories(_C PRIVATE "${TORCH}/lib")
target_link_libraries(_C PRIVATE torch_tpu_core cpu_kernels c10 torch_cpu torch_python)

install(TARGETS torch_tpu_core _C LIBRARY DESTINATION torch_tpu)
