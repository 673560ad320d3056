#include "checkpoint/sync/conversation.h"

#include <sys/socket.h>

#include <algorithm>

#include "core/numbers/dtype_traits.h"
#include "distributed/transport/waiting.h"
#include "runtime/device/interrupt.h"

namespace restride::checkpoint::weight_sync {
namespace {

bool is_unix_socket(const Descriptor& socket) {
  sockaddr_storage own{};
  socklen_t size = sizeof(own);
  return getsockname(socket.get(), reinterpret_cast<sockaddr*>(&own), &size) == 0 &&
         own.ss_family == AF_UNIX;
}

}  // namespace

void Message::refuse(const Json& value) const {
  fail("{} has sent a malformed message: {} is out of place", peer, excerpt(value));
}

const std::string& Message::to_text(const Json& value) const {
  if (!value.is_string()) refuse(value);
  return value.get_ref<const std::string&>();
}

int64_t Message::to_count(const Json& value, int64_t limit) const {
  const std::optional<int64_t> number = as_count(value);
  if (!number || *number >= limit) refuse(value);
  return *number;
}

const Json::array_t& Message::to_list(const Json& value, std::optional<size_t> length) const {
  if (!value.is_array() || value.size() != length.value_or(value.size())) refuse(value);
  return value.get_ref<const Json::array_t&>();
}

Dims Message::to_dims(const Json& value) const {
  const std::optional<Dims> dims = as_dims(value);
  if (!dims) refuse(value);
  return *dims;
}

DType Message::to_dtype(const Json& value) const {
  const std::optional<DType> dtype = find_dtype(to_text(value));
  if (!dtype) refuse(value);
  return *dtype;
}

std::string Message::bytes(std::string_view key) const {
  std::string all;
  for (const Json& byte : list(key)) all += static_cast<char>(to_count(byte, 256));
  return all;
}

Json bytes_json(std::string_view bytes) { return std::vector<uint8_t>(bytes.begin(), bytes.end()); }

std::string encode_message(std::string_view kind, Json body) {
  body["is"] = kind;
  return body.dump(-1, ' ', false, Json::error_handler_t::replace);
}

void rethrow_within(std::string_view op) {
  const auto named = [op](const std::exception& error) {
    const std::string_view text = error.what();
    return text.starts_with(fmt::format("{}: ", op)) ? std::string(text)
                                                     : fmt::format("{}: {}", op, text);
  };
  try {
    throw;
  } catch (const ValueError& error) {
    throw ValueError(named(error));
  } catch (const OSError& error) {
    throw OSError(error.code(), named(error));
  } catch (const PeerLostError& error) {
    throw PeerLostError(named(error));
  } catch (const TimeoutError& error) {
    throw TimeoutError(named(error));
  } catch (...) {
    rethrow_naming(op);
  }
}

Seconds patience_within(std::optional<Seconds> timeout) {
  constexpr Seconds kLeast{2};
  constexpr Seconds kMost{10};
  return std::clamp(timeout.value_or(kMost), kLeast, kMost);
}

Conversation::Conversation(Descriptor socket, std::string peer, bool is_interruptible)
    : link(std::move(socket), std::move(peer)),
      is_local(is_unix_socket(link.socket())),
      is_interruptible_(is_interruptible) {}

std::optional<Message> Conversation::listen(Seconds most) {
  std::optional<distributed::Link::Frame> frame = link.receive(most);
  if (!frame) {
    if (is_interruptible_ && most.count() > 0) runtime::interrupt_check.load()();
    return std::nullopt;
  }
  Message message{parse_json(frame->text, link.peer(), "its message"), std::move(frame->file),
                  link.peer()};
  if (message.is("failed"))
    fail<Error>("{} has failed: {}", link.peer(), escape(message.text("why")));
  return message;
}

void Conversation::spin(Seconds most) {
  for (distributed::Backoff backoff(most); backoff.waited() < most && !link.check();) sched_yield();
}

Message Conversation::next() {
  spin(kSpinForPeer / 4);
  while (true) {
    if (std::optional<Message> message = listen(distributed::kPollPeriod))
      return std::move(*message);
  }
}

Message Conversation::expect(std::string_view kind) {
  Message message = next();
  if (!message.is(kind)) message.refuse(member(message.body, "is"));
  return message;
}

void Conversation::check() {
  link.check();
  if (link.has_hung_up()) {
    while (true) listen(distributed::kPollPeriod);  // which ends in its reason, or in its loss
  }
  if (is_interruptible_) runtime::interrupt_check.load()();
}

void Conversation::wait_until(FunctionRef<bool()> is_done) {
  distributed::Backoff backoff(Seconds(0));
  for (Seconds next_check = distributed::kPollPeriod; !is_done();) {
    if (!backoff.spin()) usleep(50);
    if (backoff.waited() < next_check) continue;
    next_check += distributed::kPollPeriod;
    check();
  }
}

}  // namespace restride::checkpoint::weight_sync
