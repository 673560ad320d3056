// What restride._launch needs to make groups.

#include "binding/distributed/launching.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "binding/runtime/python.h"
#include "core/system/process_wide.h"
#include "core/text.h"
#include "distributed/bootstrap/connect.h"
#include "distributed/communicator.h"

namespace restride::python {
namespace {

std::vector<std::weak_ptr<distributed::Communicator>>& open_groups() {
  return process_wide([] { return std::vector<std::weak_ptr<distributed::Communicator>>(); });
}

void close_groups() {
  for (const std::weak_ptr<distributed::Communicator>& entry : open_groups()) {
    if (std::shared_ptr<distributed::Communicator> open = entry.lock()) open->abort();
  }
}

/// While Python still runs, because a transport may need it.
void finish_calls_at_exit() {
  try {
    // After an uncaught exception, such as Ctrl-C's, the peers may never come.
    if (PySys_GetObject("last_value") == nullptr) without_gil(distributed::finish_device_calls);
  } catch (const std::exception& error) {
    PySys_FormatStderr("restride: %s\n", error.what());
    fail_at_exit();
  }
  distributed::abandon_device_calls();
}

nb::handle object_of(const std::shared_ptr<void>& held) {
  return static_cast<PyObject*>(held.get());
}

/// An object with `name`, `send` and `recv`, whose results have `wait(seconds)`, and `make_summer`,
/// whose result has `sum`.
class PythonTransport final : public Transport {
 public:
  PythonTransport(nb::handle object, int64_t rank, int64_t size)
      : object_(hold(object)),
        name_(nb::cast<std::string>(object.attr("name"))),
        rank_(rank),
        size_(size) {}

  std::string name() const override { return name_; }
  int64_t rank() const override { return rank_; }
  int64_t size() const override { return size_; }
  std::unique_ptr<Request> send(const Tensor& buffer, int64_t peer, int64_t tag) override {
    return post("send", buffer, peer, tag);
  }
  std::unique_ptr<Request> recv(const Tensor& buffer, int64_t peer, int64_t tag) override {
    return post("recv", buffer, peer, tag);
  }

  bool has_sums() const override { return true; }
  std::unique_ptr<Summer> make_summer(std::span<const int64_t> ranks, uint64_t id) override {
    const AcquireGil acquired;
    return std::make_unique<PythonSummer>(
        call_on_any_thread(object_of(object_).attr("make_summer"),
                           nb::make_tuple(std::vector(ranks.begin(), ranks.end()), id)));
  }

 private:
  class PythonRequest final : public Request {
   public:
    explicit PythonRequest(nb::handle object) : object_(hold(object)) {}

    bool wait(Seconds timeout) override {
      const AcquireGil acquired;
      try {
        return nb::cast<bool>(
            call_on_any_thread(object_of(object_).attr("wait"), nb::make_tuple(timeout.count())));
      } catch (const nb::python_error& error) {
        if (!error.matches(PyExc_ConnectionError)) throw;
        throw PeerLostError(escape(nb::str(error.value()).c_str()));
      }
    }

   private:
    std::shared_ptr<void> object_;
  };

  class PythonSummer final : public Summer {
   public:
    explicit PythonSummer(nb::handle object) : object_(hold(object)) {}

    std::unique_ptr<Request> sum(const Tensor& values) override {
      const AcquireGil acquired;
      return std::make_unique<PythonRequest>(call_on_any_thread(
          object_of(object_).attr("sum"), nb::make_tuple(nb::cast(values, nb::rv_policy::copy))));
    }

   private:
    std::shared_ptr<void> object_;
  };

  std::unique_ptr<Request> post(const char* method, const Tensor& buffer, int64_t peer,
                                int64_t tag) {
    const AcquireGil acquired;
    return std::make_unique<PythonRequest>(
        call_on_any_thread(object_of(object_).attr(method),
                           nb::make_tuple(nb::cast(buffer, nb::rv_policy::copy), peer, tag)));
  }

  std::shared_ptr<void> object_;
  std::string name_;
  int64_t rank_;
  int64_t size_;
};

Group gather_and_connect(int64_t rank, int64_t size, double timeout, nb::handle gather,
                         nb::handle make_transport) {
  const distributed::Membership membership{rank, size, Seconds(timeout)};
  const auto gather_text = [&](const std::string& own) {
    const AcquireGil acquired;
    return nb::cast<std::vector<std::string>>(gather(own));
  };
  const auto transport = [&]() -> std::shared_ptr<Transport> {
    const AcquireGil acquired;
    return to_transport(make_transport(), rank, size);
  };
  return closed_at_exit(without_gil(
      [&] { return distributed::connect_by_gathering(membership, gather_text, transport); }));
}

}  // namespace

std::shared_ptr<Transport> to_transport(nb::handle object, int64_t rank, int64_t size) {
  return std::make_shared<PythonTransport>(object, rank, size);
}

Group closed_at_exit(Group group) {
  std::erase_if(open_groups(), [](const auto& entry) { return entry.expired(); });
  open_groups().push_back(group.communicator());
  return group;
}

void bind_launching(nb::module_& module) {
  Py_AtExit(close_groups);
  module.def("finish_calls_at_exit", finish_calls_at_exit);
  nb::module_::import_("atexit").attr("register")(module.attr("finish_calls_at_exit"));
  module.def("finish_device_calls", [] { without_gil(distributed::finish_device_calls); });
  module.def("launched_job", [] {
    const LaunchedJob job = distributed::launched_job();
    using Launcher = LaunchedJob::Launcher;
    const bool is_mpi = job.launcher == Launcher::kOpenMpi || job.launcher == Launcher::kMpich;
    return std::tuple(job.rank, job.size, is_mpi, job.spans_hosts);
  });
  module.def("connect_launched", [](double timeout) {
    return closed_at_exit(without_gil([&] { return init({.timeout = Seconds(timeout)}); }));
  });
  module.def(
      "connect_by_name", [](const std::string& name, int64_t rank, int64_t size, double timeout) {
        return closed_at_exit(without_gil(
            [&] { return distributed::connect_by_name(name, {rank, size, Seconds(timeout)}); }));
      });
  module.def("connect_by_gathering", gather_and_connect);
  module.def("check_spawn", [](int64_t count, double timeout) {
    distributed::check_spawn(count, Seconds(timeout));
  });
  module.def("check_init",
             [](double timeout) { distributed::check_timeout("init", Seconds(timeout)); });
}

}  // namespace restride::python
