// A process with nine domains. It caches two chunks, starts a request that its first domain holds
// up, and says "done". After a line on its input it unmaps both buffers.
#include <iostream>

#include "tests/engines/rig.h"

int main() try {
  using namespace pinwatch::test;  // NOLINT(google-build-using-namespace)
  Rig rig(9);
  const Chunks cached(2);
  const Pages pending(1);
  must(rig.start(cached.at(), cached.bytes()) == 0 && Held(rig).status == 0, "the first request");
  Stop stop;
  rig.cards[0].before_register = [&](auto&) { return stop.pass(); };
  must(rig.start(pending.at(), kPage, 0, 0b11) == 0 && stop.is_reached_by(1), "the second request");
  std::cout << "done" << std::endl;
  std::cin.ignore();
  munmap(cached.at(1), kPage);
  munmap(pending.at(), kPage);
  stop.open();
  return Held(rig).status == -ECANCELED ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
