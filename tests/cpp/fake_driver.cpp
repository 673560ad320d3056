#include "fake_driver.h"

#include <dlfcn.h>

#include <algorithm>
#include <cstring>
#include <utility>

#include "core/arithmetic.h"
#include "guarded_buffer.h"
#include "host_compiler.h"

namespace restride::test {
namespace {

using cuda::Handle;
using cuda::kSuccess;
using cuda::Status;

constexpr Status kInvalidImage = 200;
constexpr Status kInvalidContext = 201;
constexpr Status kInvalidHandle = 400;

FakeDriver* fake = nullptr;

struct FakeEvent {
  FakeDriver::Context* context;
  FakeDriver::Stream* stream = nullptr;
  int64_t position = 0;
};

struct FakeModule {
  FakeDriver::Context* context;
  void* library;
  int64_t inline_bytes;
  HostCompiler::RunBlock run_block = nullptr;
};

template <class T>
Status make_handle(Handle* handle, T value) {
  *handle = fake->handles.emplace_back(std::make_shared<T>(std::move(value))).get();
  return fake->current != nullptr ? kSuccess : kInvalidContext;
}

FakeDriver::Stream& stream_of(Handle handle) {
  return handle != nullptr ? *static_cast<FakeDriver::Stream*>(handle)
                           : *fake->current->default_stream;
}

Status enqueue(Handle handle, FakeDriver::Work work) {
  if (fake->current == nullptr || stream_of(handle).context != fake->current)
    return kInvalidContext;
  FakeDriver::Stream& stream = stream_of(handle);
  if (stream.graph != nullptr) {
    stream.graph->work.push_back(std::move(work));
  } else {
    stream.pending.push_back(std::move(work));
  }
  return kSuccess;
}

template <class T, class Value>
Status give(T* place, Value value) {
  *place = value;
  return kSuccess;
}

Status allocate_in(std::map<std::byte*, int64_t, std::less<>>& blocks, void** memory,
                   size_t bytes) {
  if (fake->current == nullptr) return kInvalidContext;
  *memory = std::memset(std::aligned_alloc(256, round_up(bytes, 256)), 0xEE, bytes);
  blocks.emplace(static_cast<std::byte*>(*memory), bytes);
  return kSuccess;
}

int64_t free_in(std::map<std::byte*, int64_t, std::less<>>& blocks, void* memory) {
  fake->finish_all();
  const int64_t bytes = blocks.extract(static_cast<std::byte*>(memory)).mapped();
  std::free(memory);
  return bytes;
}

FakeDriver::Mapping* mapping_of(const void* pointer) {
  const auto found = std::ranges::find_if(fake->mappings, [&](const FakeDriver::Mapping& mapping) {
    return std::less_equal<const void*>()(mapping.bytes.data(), pointer) &&
           std::less<const void*>()(pointer, mapping.bytes.data() + mapping.bytes.size());
  });
  return found != fake->mappings.end() ? &*found : nullptr;
}

unsigned access_to(const FakeDriver::Mapping& mapping, int gpu) {
  return std::ranges::count(mapping.open_to, gpu) > 0 ? cuda::kReadWriteAccess : 0;
}

/// Work that uses memory. What is not open to its GPU reads as garbage.
Status enqueue_access(Handle stream, FakeDriver::Work work) {
  return enqueue(stream, [work = std::move(work), context = fake->current] {
    const auto scramble = [&] {
      for (const FakeDriver::Mapping& mapping : fake->mappings) {
        if (access_to(mapping, context->ordinal) != 0) continue;
        for (std::byte& byte : mapping.bytes) byte = ~byte;
      }
    };
    scramble();
    work();
    scramble();
  });
}

void add_devices(cuda::Driver& driver) {
  driver.init = [](unsigned) { return kSuccess; };
  driver.version = [](int* version) { return give(version, fake->version); };
  driver.error_name = [](Status, const char** name) { return give(name, "FAKE_ERROR"); };
  driver.error_text = [](Status, const char** text) { return give(text, "a fake failure"); };
  driver.device_count = [](int* count) {
    return give(count, static_cast<int>(fake->contexts.size()));
  };
  driver.device_name = [](char* name, int, int) { return give(name, 'F'); };
  driver.device_attribute = [](int* value, int attribute, int) {
    const bool is_major = attribute == cuda::kMajorCapabilityAttribute;
    return give(value, is_major ? fake->capability / 10 : fake->capability % 10);
  };
  driver.device_memory = [](size_t* bytes, int) { return give(bytes, size_t{1} << 32); };
  driver.can_access_peer = [](int* can, int, int) { return give(can, fake->has_peers ? 1 : 0); };
  driver.enable_peer_access = [](Handle peer, unsigned) {
    std::vector<FakeDriver::Context*>& peers = fake->current->peers;
    if (std::ranges::count(peers, peer) > 0) return cuda::kPeerAccessAlreadyEnabled;
    peers.push_back(static_cast<FakeDriver::Context*>(peer));
    return kSuccess;
  };
  driver.retain_context = [](Handle* context, int device) {
    fake->contexts.at(device).is_retained = true;
    return give(context, &fake->contexts[device]);
  };
  driver.context_state = [](int device, unsigned*, int* is_active) {
    return give(is_active, fake->contexts.at(device).is_retained ? 1 : 0);
  };
  driver.get_context = [](Handle* context) { return give(context, fake->current); };
  driver.set_context = [](Handle context) {
    return give(&fake->current, static_cast<FakeDriver::Context*>(context));
  };
  driver.context_device = [](int* device) {
    return fake->current != nullptr ? give(device, fake->current->ordinal) : kInvalidContext;
  };
  driver.synchronize_context = [] {
    ++fake->host_waits;
    fake->finish_all();
    return kSuccess;
  };
}

void add_memory(cuda::Driver& driver) {
  driver.allocate = [](void** memory, size_t bytes) {
    if (std::cmp_greater(bytes, fake->free_bytes)) return cuda::kOutOfMemory;
    fake->free_bytes -= static_cast<int64_t>(bytes);
    return allocate_in(fake->device_blocks, memory, bytes);
  };
  driver.free = [](void* memory) {
    fake->free_bytes += free_in(fake->device_blocks, memory);
    return kSuccess;
  };
  driver.allocate_host = [](void** memory, size_t bytes, unsigned) {
    return allocate_in(fake->pinned_blocks, memory, bytes);
  };
  driver.free_host = [](void* memory) {
    free_in(fake->pinned_blocks, memory);
    return kSuccess;
  };
  driver.pointer_attributes = [](unsigned, const int* attributes, void** values,
                                 const void* pointer) {
    if (attributes[0] == cuda::kIpcCapableAttribute) {
      FakeDriver::Mapping* const mapping = mapping_of(pointer);
      *static_cast<unsigned*>(values[0]) = mapping == nullptr ? 1 : 0;
      return give(static_cast<Handle*>(values[2]),
                  mapping != nullptr && mapping->is_pool ? mapping : nullptr);
    }
    const auto* const address = static_cast<const std::byte*>(pointer);
    if (std::ranges::any_of(fake->pinned_blocks, [&](const auto& block) {
          return block.first <= address && address < block.first + block.second;
        })) {
      *static_cast<unsigned*>(values[0]) = cuda::kHostMemoryType;
      *static_cast<const void**>(values[1]) = pointer;
    }
    return kSuccess;
  };
  driver.memory_access = [](unsigned long long* access, const cuda::MemoryLocation* location,
                            const void* pointer) {
    const FakeDriver::Mapping* const mapping = mapping_of(pointer);
    return mapping == nullptr || mapping->is_pool ? kInvalidHandle
                                                  : give(access, access_to(*mapping, location->id));
  };
  driver.pool_access = [](unsigned* access, Handle pool, const cuda::MemoryLocation* location) {
    return give(access, access_to(*static_cast<FakeDriver::Mapping*>(pool), location->id));
  };
  driver.copy = [](void* to, const void* from, size_t bytes, Handle stream) {
    ++fake->copies;
    return enqueue_access(stream, [=] { std::memcpy(to, from, bytes); });
  };
  driver.copy_pitched = [](const cuda::PitchedCopy* wanted, Handle stream) {
    ++fake->copies;
    return enqueue_access(stream, [copy = *wanted] {
      for (size_t row = 0; row < copy.rows; ++row) {
        std::memcpy(copy.to.address + row * copy.to.pitch,
                    copy.from.address + row * copy.from.pitch, copy.row_bytes);
      }
    });
  };
}

void add_streams(cuda::Driver& driver) {
  driver.create_stream = [](Handle* stream, unsigned, int) {
    return give(stream, &fake->streams.emplace_back(FakeDriver::Stream{fake->current}));
  };
  driver.stream_context = [](Handle stream, Handle* context) {
    return give(context, stream_of(stream).context);
  };
  driver.create_event = [](Handle* event, unsigned) {
    return make_handle(event, FakeEvent{fake->current});
  };
  driver.record_event = [](Handle handle, Handle stream) {
    auto& event = *static_cast<FakeEvent*>(handle);
    event.stream = &stream_of(stream);
    event.position = event.stream->finished + std::ssize(event.stream->pending);
    return event.context == event.stream->context ? kSuccess : kInvalidHandle;
  };
  driver.wait_event = [](Handle stream, Handle handle, unsigned) {
    return enqueue(stream, [event = *static_cast<FakeEvent*>(handle)] {
      event.stream->run_until(event.position);
    });
  };
  driver.query_event = [](Handle handle) {
    const auto& event = *static_cast<FakeEvent*>(handle);
    return event.stream->finished >= event.position ? kSuccess : cuda::kNotReady;
  };
  driver.synchronize_event = [](Handle handle) {
    const auto& event = *static_cast<FakeEvent*>(handle);
    ++fake->host_waits;
    event.stream->run_until(event.position);
    return kSuccess;
  };
  driver.launch_host = [](Handle stream, cuda::HostFunction function, void* argument) {
    return enqueue(stream, [=] { function(argument); });
  };
  driver.exchange_capture_mode = [](int*) { return kSuccess; };
  driver.capture_info = [](Handle stream, int* status, uint64_t*, Handle* graph, const Handle**,
                           size_t*) {
    *graph = stream_of(stream).graph;
    return give(status, *graph != nullptr ? 1 : 0);
  };
  driver.create_user_object = [](Handle* object, void* pointer, cuda::HostFunction destroy,
                                 unsigned, unsigned) {
    return make_handle(object, std::shared_ptr<void>(pointer, destroy));
  };
  driver.retain_user_object = [](Handle graph, Handle object, unsigned, unsigned) {
    static_cast<FakeDriver::Graph*>(graph)->objects.push_back(
        std::move(*static_cast<std::shared_ptr<void>*>(object)));
    return kSuccess;
  };
}

/// Blocks run last to first, each on shared memory that ends at a guard page.
void run_kernel(const FakeModule& module, const uint8_t* table, unsigned blocks,
                unsigned shared_bytes) {
  const GuardedBuffer shared(round_up(shared_bytes, 16), 0, /*at_end=*/true, 0);
  while (blocks-- > 0) {
    std::memset(shared.data(), 0xDD, shared_bytes);
    module.run_block(table, blocks, reinterpret_cast<uint8_t*>(shared.data()));
  }
}

void add_kernels(cuda::Driver& driver) {
  driver.load_module = [](Handle* module, const void* image) {
    const auto* const text = static_cast<const char*>(image);
    void* const library = dlopen(std::strchr(text, ' ') + 1, RTLD_NOW);
    if (library == nullptr) return kInvalidImage;
    return make_handle(module, FakeModule{fake->current, library, std::stoi(text)});
  };
  driver.find_function = [](Handle* function, Handle handle, const char* name) {
    auto& module = *static_cast<FakeModule*>(handle);
    module.run_block = reinterpret_cast<HostCompiler::RunBlock>(dlsym(module.library, name));
    return module.run_block != nullptr ? give(function, handle) : kInvalidImage;
  };
  driver.launch = [](Handle function, unsigned blocks, unsigned, unsigned, unsigned, unsigned,
                     unsigned, unsigned shared_bytes, Handle stream, void** arguments, void**) {
    const auto& module = *static_cast<FakeModule*>(function);
    if (fake->launch_status != kSuccess) return std::exchange(fake->launch_status, kSuccess);
    if (module.context != fake->current || shared_bytes > 48 * kKiB) return kInvalidHandle;
    ++fake->launches;
    const auto* const words = static_cast<const int64_t*>(arguments[0]);
    const std::vector copy(words, words + std::max<int64_t>(module.inline_bytes / 8, 1));
    return enqueue_access(stream, [=] {
      const void* table = copy.data();
      if (module.inline_bytes == 0) std::memcpy(static_cast<void*>(&table), copy.data(), 8);
      run_kernel(module, static_cast<const uint8_t*>(table), blocks, shared_bytes);
    });
  };
}

}  // namespace

void FakeDriver::Stream::run_until(int64_t position) {
  for (; finished < position; ++finished) {
    pending.front()();
    pending.pop_front();
  }
}

FakeDriver::FakeDriver(int gpus) {
  fake = this;
  for (int ordinal = 0; ordinal < gpus; ++ordinal) {
    Context& context = contexts.emplace_back(Context{ordinal});
    context.default_stream = &streams.emplace_back(Stream{&context});
  }
}

FakeDriver::~FakeDriver() {
  for (const auto* blocks : {&device_blocks, &pinned_blocks}) {
    for (const auto& [data, bytes] : *blocks) std::free(data);
  }
  fake = nullptr;
}

cuda::Driver FakeDriver::functions() {
  cuda::Driver driver;
  for (const auto add : {add_devices, add_memory, add_streams, add_kernels}) add(driver);
  return driver;
}

FakeDriver::Stream& FakeDriver::stream(uintptr_t handle) {
  return *reinterpret_cast<Stream*>(handle);  // NOLINT(performance-no-int-to-ptr)
}

void FakeDriver::finish_all() {
  for (auto stream = streams.rbegin(); stream != streams.rend(); ++stream) {
    stream->run_until(stream->finished + std::ssize(stream->pending));
  }
}

}  // namespace restride::test
