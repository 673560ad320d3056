#pragma once

#include <functional>
#include <memory>

namespace restride {

/// Runs calls one at a time, in the order in which they are made: on the caller's thread, or on one
/// in the background that lives only while there is use for it.
class Turns {
  struct Line;

 public:
  /// Waits for the earlier calls, and holds up later ones while it lives.
  class Turn {
   public:
    explicit Turn(Turns& turns);
    ~Turn();
    Turn(const Turn&) = delete;
    Turn& operator=(const Turn&) = delete;

   private:
    Line& line_;
  };

  Turns();

  /// `job` does not throw. It may own this object.
  void submit(std::function<void()> job);

 private:
  std::shared_ptr<Line> line_;
};

}  // namespace restride
