#include "core/system/settings.h"

#include <array>
#include <cstdlib>

#include "core/check.h"
#include "core/system/process_wide.h"
#include "core/text.h"

namespace restride {

namespace {

std::string_view variable(FunctionRef<const char*(const char*)> lookup, const char* name) {
  const char* value = lookup(name);
  return trim(value != nullptr ? value : "");
}

}  // namespace

Settings parse_settings(FunctionRef<const char*(const char*)> lookup) {
  const auto text = [&](const char* name) { return variable(lookup, name); };
  // These variables belong to other programs, so a value we cannot read is not our error.
  const auto count = [&](const char* name) {
    const std::string_view list = text(name);  // such as "4,2", or Slurm's "4(x3),2"
    const std::optional<int64_t> value = parse_int(trim(list.substr(0, list.find_first_of(",("))));
    return value > 0 ? value : std::nullopt;
  };

  Settings result;
  result.num_threads = count("OMP_NUM_THREADS");
  for (const char* name : {"SLURM_STEP_TASKS_PER_NODE", "MPI_LOCALNRANKS",
                           "OMPI_COMM_WORLD_LOCAL_SIZE", "LOCAL_WORLD_SIZE"}) {
    if (!count(name)) continue;
    result.ranks_on_host = *count(name);
    result.ranks_variable = name;
  }
  result.job_cpus = count("SLURM_CPUS_ON_NODE");
  result.simd = text("RESTRIDE_SIMD");
  if (const std::string_view size = text("RESTRIDE_CACHED_MEMORY"); !size.empty()) {
    result.cached_memory_bytes = parse_size(size);
    RESTRIDE_CHECK(result.cached_memory_bytes,
                   "RESTRIDE_CACHED_MEMORY: {} is not a size such as 512MiB", quote(size));
  }

  for (const auto& [name, suffix] : {std::pair("HOME", "/.cache/restride"),
                                     {"XDG_CACHE_HOME", "/restride"},
                                     {"RESTRIDE_CACHE_DIR", ""}}) {
    if (!text(name).empty()) result.cache_folder = std::string(text(name)) + suffix;
  }
  for (const char* name : {"CUDA_PATH", "CUDA_HOME"}) {
    if (!text(name).empty()) result.cuda_home = text(name);
  }
  result.nvrtc = text("RESTRIDE_NVRTC");
  const auto devices = [&](const char* name) {
    const int64_t number = parse_int(text(name)).value_or(0);
    RESTRIDE_CHECK(text(name).empty() || (1 <= number && number <= 64),
                   "{}: {} is not a number from 1 to 64", name, quote(text(name)));
    return number;
  };
  result.cuda_devices = devices("RESTRIDE_CUDA_DEVICES");
  result.cuda_peer_access = text("RESTRIDE_CUDA_PEER_ACCESS");
  result.xpu_devices = devices("RESTRIDE_XPU_DEVICES");
  result.xpu_peer_access = text("RESTRIDE_XPU_PEER_ACCESS");
  const std::string_view xpu_type = text("RESTRIDE_XPU_TYPE");
  RESTRIDE_CHECK(xpu_type.empty() || xpu_type == "gpu" || xpu_type == "cpu",
                 "RESTRIDE_XPU_TYPE: {} is neither gpu nor cpu", quote(xpu_type));
  result.xpu_is_cpu = xpu_type == "cpu";
  result.mpi = text("RESTRIDE_MPI");
  result.nccl = text("RESTRIDE_NCCL");
  const std::string_view single_copy = text("RESTRIDE_SINGLE_COPY");
  RESTRIDE_CHECK(single_copy.empty() || single_copy == "0" || single_copy == "1",
                 "RESTRIDE_SINGLE_COPY: {} is neither 0 nor 1", quote(single_copy));
  result.single_copy = single_copy != "0";
  return result;
}

LaunchedJob parse_launched_job(FunctionRef<const char*(const char*)> lookup) {
  struct Variables {
    LaunchedJob::Launcher launcher;
    const char* rank;
    const char* size;
    const char* size_on_host;
  };
  // The innermost launcher comes first: torchrun is often started by one of the others.
  constexpr std::array<Variables, 4> kLaunchers = {{
      {LaunchedJob::Launcher::kTorchrun, "RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"},
      {LaunchedJob::Launcher::kOpenMpi, "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE",
       "OMPI_COMM_WORLD_LOCAL_SIZE"},
      {LaunchedJob::Launcher::kMpich, "PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS"},
      {LaunchedJob::Launcher::kSlurm, "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", ""},
  }};
  const auto text = [&](const char* name) { return variable(lookup, name); };
  for (const Variables& names : kLaunchers) {
    if (text(names.rank).empty() || text(names.size).empty()) continue;
    // srun sets these too when it serves PMI.
    if (names.launcher == LaunchedJob::Launcher::kMpich && text(names.size_on_host).empty() &&
        !text("SLURM_STEP_NUM_TASKS").empty()) {
      continue;
    }
    const int64_t rank = parse_int(text(names.rank)).value_or(-1);
    const int64_t size = parse_int(text(names.size)).value_or(0);
    RESTRIDE_CHECK(0 <= rank && rank < size, "init: {} is {} and {} is {}; a rank is in [0, size)",
                   names.rank, quote(text(names.rank)), names.size, quote(text(names.size)));
    LaunchedJob job{names.launcher, rank, size, {}, {}};
    if (const auto here = parse_int(text(names.size_on_host))) job.spans_hosts = *here < size;
    if (names.launcher == LaunchedJob::Launcher::kSlurm) {
      job.spans_hosts = parse_int(text("SLURM_STEP_NUM_NODES")) > 1;
      job.name = fmt::format("slurm {} {}", text("SLURM_JOB_ID"), text("SLURM_STEP_ID"));
    } else if (names.launcher == LaunchedJob::Launcher::kTorchrun) {
      RESTRIDE_CHECK(size == 1 || !text("MASTER_PORT").empty(),
                     "init: RANK and WORLD_SIZE are set, but MASTER_PORT is not; it tells this job "
                     "from others");
      job.name = fmt::format("torchrun {} {} {}", text("MASTER_PORT"), text("TORCHELASTIC_RUN_ID"),
                             text("TORCHELASTIC_RESTART_COUNT"));
    }
    return job;
  }
  return {};
}

const Settings& settings() {
  return process_wide(
      [] { return parse_settings([](const char* name) { return std::getenv(name); }); });
}

}  // namespace restride
