// Keys that must stop working.
#pragma once

#include <pinwatch/pinwatch.hpp>
#include <string_view>

#include "tools/selftest/result.h"

namespace pinwatch::selftest {

// Whoever is given a key, and writes with it.
struct Peer {
  uint32_t access;  // that the key needs
  uint32_t pinwatch_region::*key;
  // False if the device refuses the key.
  std::function<bool(char* target, uint32_t key, std::string_view bytes)> write;

  // These two fail the case otherwise. The second does not touch the target, which may be unmapped.
  void must_arrive(char* target, uint32_t with) const;
  void must_be_refused(char* target, uint32_t with) const;
};

Result check_keys(const Peer& peer, const std::function<Cache()>& open_cache);

}  // namespace pinwatch::selftest
