// Links the streams of this process that publish for the same engine. A router applies
// AllBlocksCleared to the whole engine, so when one stream sends it, the others must republish
// their blocks.
#pragma once

#include <functional>
#include <string>

namespace kvkeep::events {

// Registers one stream until it is destroyed. Thread-safe.
class SiblingStreams {
 public:
  // `on_cleared` is called on another stream's thread with the registry's mutex held, and must not
  // block.
  SiblingStreams(std::string engine, std::function<void()> on_cleared);
  SiblingStreams(const SiblingStreams&) = delete;
  ~SiblingStreams();

  // Calls `on_cleared` of every other stream of the engine.
  void NotifyCleared() const;

 private:
  const std::string engine_;
  const std::function<void()> on_cleared_;
};

}  // namespace kvkeep::events
