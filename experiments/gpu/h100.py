"""H100s that can be compiled for, on a machine that has none.

Import it before JAX starts a back end, in the Python that `experiments/gpu/setup` prints.
"""

import os

import jax
import numpy as np
from jax.experimental import topologies
from jax.sharding import Mesh

jax.config.update("jax_platforms", "cpu")
os.environ["XLA_FLAGS"] = (
    os.environ.get("XLA_FLAGS", "") + " --xla_gpu_autotune_level=0"
    " --xla_gpu_cudnn_deviceless_compilation_mode=CUDNN_DEVICELESS_COMPILATION_ALWAYS"
)

TARGET = """gpu_device_info {
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98 threads_per_warp: 32
  threads_per_block_limit: 1024 threads_per_core_limit: 2048
  registers_per_block_limit: 65536 registers_per_core_limit: 65536
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472
  thread_dim_limit_x: 1024 thread_dim_limit_y: 1024 thread_dim_limit_z: 64
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  device_memory_size: 84942979072 memory_bandwidth: 3352320000000 l2_cache_size: 52428800
  cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }
  driver_version: "13.0.0" runtime_version: "13.0.0"
  compile_time_toolkit_version: "13.0.0" dnn_version: "9.23.2" }
platform_name: "CUDA" dnn_version_info { major: 9 minor: 23 }
device_description_str: "NVIDIA H100 80GB HBM3" """


def mesh(devices: int = 1, hosts: int = 1) -> Mesh:
    """A mesh with the one axis "rows", of so many devices on each host. It runs nothing."""
    topology = topologies.get_topology_desc(
        platform="cuda", target_config=TARGET, topology=f"1x{hosts}x{devices}"
    )
    return Mesh(np.array(topology.devices), ("rows",))
