// /dev/pinwatch, as a program that does not use the library would see it.
#pragma once

#include <gtest/gtest.h>

#include <csignal>
#include <fstream>
#include <optional>

#include "base/linux/module.h"
#include "tests/support/memory.h"

#define SKIP_WITHOUT_MODULE() \
  if (!pinwatch::module::open().valid()) GTEST_SKIP() << "needs the module, which the guest loads"

namespace pinwatch::test {

inline void write_setting(const std::string& path, const std::string& value) {
  must((std::ofstream(path) << value << std::flush).good(), path.c_str());
}

// Makes a process's first watch slow, with many mappings, and sends it a signal each millisecond.
class FrequentSignals {
 public:
  explicit FrequentSignals(int count) {
    for (size_t page = 0; page < kMappings; page += 2) {
      must(mprotect(many_.at(page), kPage, PROT_READ) == 0, "mprotect");
    }
    left_ = count;
    struct sigaction without_restart {};
    without_restart.sa_handler = [](int) {
      if (--left_ == 0) timer_delete(timer_);
    };
    sigevent event{};
    event.sigev_signo = SIGUSR1;
    const timespec period{0, sys::kMillisecond};
    const itimerspec periodic{period, period};
    must(sigaction(SIGUSR1, &without_restart, nullptr) == 0 &&
             timer_create(CLOCK_MONOTONIC, &event, &timer_) == 0 &&
             timer_settime(timer_, 0, &periodic, nullptr) == 0,
         "starting a timer");
  }
  ~FrequentSignals() { timer_delete(timer_); }
  FrequentSignals(const FrequentSignals&) = delete;
  FrequentSignals& operator=(const FrequentSignals&) = delete;

 private:
  static constexpr size_t kMappings = 20000;
  static inline std::atomic<int> left_;
  static inline timer_t timer_;
  Pages many_{kMappings};
};

// Sets a parameter of the module while it lives.
class Parameter {
 public:
  Parameter(const char* name, size_t value)
      : path_(std::string("/sys/module/pinwatch/parameters/") + name) {
    std::ifstream(path_) >> before_;
    write_setting(path_, std::to_string(value));
  }
  ~Parameter() { std::ofstream(path_) << before_; }
  Parameter(const Parameter&) = delete;
  Parameter& operator=(const Parameter&) = delete;

 private:
  std::string path_;
  std::string before_;
};

class Device {
 public:
  Device() { must(descriptor_.valid(), "opening /dev/pinwatch"); }
  ~Device() { munmap(const_cast<char*>(mapping_), PW_MAP_BYTES); }
  Device(const Device&) = delete;
  Device& operator=(const Device&) = delete;

  [[nodiscard]] int get() const { return descriptor_.get(); }
  [[nodiscard]] char* mapping() const { return const_cast<char*>(mapping_); }

  template <class Argument>
  int call(unsigned long command, Argument argument) const {  // NOLINT(modernize-use-nodiscard)
    return sys::status(SYS_ioctl, get(), command, argument);
  }

  [[nodiscard]] int watch(Range range, Range to_be_pinned = {}, uint64_t cookie = 0) const {
    const pw_watch_args request{range.start, range.end, to_be_pinned.start, to_be_pinned.end,
                                cookie};
    return call(PW_WATCH, &request);
  }

  [[nodiscard]] int record(int slot, uint32_t flags = 0) const {
    const pw_record_args request{static_cast<uint32_t>(slot), flags};
    return call(PW_RECORD, &request);
  }

  [[nodiscard]] std::optional<pw_next_args> next(uint64_t until = UINT64_MAX) const {
    pw_next_args event{};
    event.until = until;
    return call(PW_NEXT, &event) == 1 ? std::optional(event) : std::nullopt;
  }

  [[nodiscard]] uint64_t counter() const {
    return *reinterpret_cast<const volatile uint64_t*>(mapping_);
  }
  [[nodiscard]] unsigned mark(int slot) const {
    return static_cast<unsigned char>(mapping_[PW_MARKS_OFFSET + static_cast<size_t>(slot)]);
  }

 private:
  Descriptor descriptor_ = module::open();
  const volatile char* mapping_ = map(nullptr, PW_MAP_BYTES, MAP_SHARED, get(), PROT_READ);
};

}  // namespace pinwatch::test
