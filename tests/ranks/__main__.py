import datetime
import importlib
import json
import os
import pathlib
import sys
import time
import traceback

import torch
import torch.distributed as dist


def main(folder, *checks):
    os.environ["JOB_FOLDER"] = folder
    dist.init_process_group(timeout=datetime.timedelta(minutes=3))
    results = {}
    for check in checks:
        module, name = check.split(".")
        torch.manual_seed(1234)
        start = time.perf_counter()
        try:
            getattr(importlib.import_module(f"ranks.{module}"), name)(
                dist.get_rank(), dist.get_world_size()
            )
            torch.tpu.synchronize()
            dist.barrier()
            results[check] = None
        except Exception:
            results[check] = f"rank {dist.get_rank()}: {traceback.format_exc()}"
            raise
        finally:
            pathlib.Path(folder, f"{dist.get_rank()}.json").write_text(json.dumps(results))
        if dist.get_rank() == 0:
            print(f"{check} passed in {time.perf_counter() - start:.1f} s", flush=True)
    dist.destroy_process_group()


main(*sys.argv[1:])
