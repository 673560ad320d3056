#pragma once

// The names of the runtime's waits.

#include <cstdint>

namespace restride::runtime {

/// Every kind of wait and retention that the runtime adds. A test omits each in turn, to prove
/// that it is needed and that its absence is noticed.
enum class Safeguard : uint8_t {
  kWaitForInputs,      // a step waits for the current stream of a device that it reads
  kWaitForOutputs,     // or writes
  kWaitForHops,        // and for the steps that feed it
  kJoinInputs,         // the current stream of a device that was read waits for the step
  kJoinOutputs,        // or that was written
  kBlockHost,          // a blocking copy is complete on return
  kStagePageable,      // a non-blocking one has read a pageable source by then
  kStageOverlap,       // inputs are read before outputs that share their memory are written
  kRetain,             // memory that is not stream-ordered outlives the work on it
  kRecordResized,      // resize_'s old block outlives the copy out of it
  kHoldRecorded,       // a block is not reused before the streams recorded on it are done
  kSyncBeforeRelease,  // a segment goes back to the backend only when its device is idle
  kWaitForOwnStream,   // an op on a framework's stream waits for the stream of its other tensors
  kJoinOwnStream,      // and that stream for the op
  kWaitForDownloads,   // the host unpacks pinned memory only once a device has filled it
  kWaitBeforePacking,  // and packs a blocking copy's source only after the stream's earlier work
  kHoldForGraph,       // stream-ordered memory outlives a graph that uses it
  kWaitForTaskPeers,   // a task waits for the current stream of a peer whose memory it uses
  kJoinTaskPeers,      // and that stream for the task
  kWaitForCaller,      // async work waits for the stream that started it
  kJoinAsyncWork,      // and the stream that waits for it does so
  kHoldUntilJoined,    // its tensors are not freed before that
  kHoldUnjoined,       // nor reused before it is done, if another or none waits
  kNone,
};

/// Always true in the library. Only the tests' executable can say otherwise.
bool upholds(Safeguard safeguard);

}  // namespace restride::runtime
