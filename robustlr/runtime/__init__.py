"""Where a job runs: devices, hosts, paths, progress and the compilation cache."""

from robustlr.runtime._compilation_cache import use_compilation_cache
from robustlr.runtime._devices import Devices, environment
from robustlr.runtime._lock import locked
from robustlr.runtime._mesh import shardings
from robustlr.runtime._paths import (
    as_path,
    clear_unfinished,
    entries,
    is_taken,
    local_copy,
    remove_folder,
    rename_folder,
)
from robustlr.runtime._process import release_freed_memory, rest_idle_threads, retain_freed_memory
from robustlr.runtime._progress import Progress
from robustlr.runtime.buckets import in_bucket, names_in, reaching, upload
from robustlr.runtime.hosts import is_first, join_hosts, on_first
