#include "grants/windows.h"

#include <cerrno>

namespace pinwatch::grants {

// A type 1 window is taken back by binding it to nothing, so each grant takes two binds.
bool Windows::is_worn_out(const Window& window) const {
  const uint32_t most = setup_.backend.max_binds;
  return most != 0 && window.binds + (is_type_2() ? 1 : 2) > most;
}

// We choose the low byte of a type 2 window's key. The provider counts up that of a type 1.
std::optional<uint32_t> Windows::next_key(const Window& window) const {
  if (is_worn_out(window)) return std::nullopt;
  return quarantine_.first_free(Quarantine::after(window.key), is_type_2() ? 255 : 1);
}

int Windows::open(Window*& window) {
  if (counts_.windows_opened - counts_.windows_closed >= setup_.options.max_windows) return -ENOKEY;
  window = pool_.take(arena_);
  if (window == nullptr) return -ENOMEM;
  *window = {};
  const int error = as_error(setup_.backend.open_window(
      setup_.backend.context, is_type_2() ? IBV_MW_TYPE_2 : IBV_MW_TYPE_1, &window->handle));
  if (error != 0) {
    pool_.give_back(window);
    const bool device_is_full = error == -ENOMEM || error == -EAGAIN || error == -ENOSPC;
    return device_is_full && counts_.windows_opened != counts_.windows_closed ? -ENOKEY : error;
  }
  window->key = window->handle->rkey;
  ++counts_.windows_opened;
  return 0;
}

int Windows::take(Window*& window) {
  if (clean_.empty()) unpark(sys::now());
  while (true) {
    Window* candidate = clean_.take_first();
    if (candidate != nullptr) {
      --counts_.clean;
    } else if (const int error = open(candidate)) {
      return error;
    }
    if (const std::optional<uint32_t> key = next_key(*candidate)) {
      candidate->key = *key;
      ++candidate->binds;
      window = candidate;
      return 0;
    }
    park(*candidate);
  }
}

void Windows::give_back(Window& window) {
  if (is_spent(window)) return park(window);
  clean_.append(window);
  ++counts_.clean;
}

void Windows::park(Window& window) {
  window.parked_until = sys::now() + std::max(quarantine_.duration(), sys::kMillisecond);
  parked_.append(window);
  ++counts_.parked;
}

void Windows::unpark(sys::Nanos now) {
  while (next_unparking() <= now) {
    Window& window = *parked_.take_first();
    --counts_.parked;
    const bool wanted = !is_worn_out(window) && counts_.clean < setup_.options.max_grants;
    if (wanted || close(window) != 0) give_back(window);
  }
}

int Windows::close_on_device(Window& window) const {
  if (window.handle == nullptr) return 0;
  const int error = as_error(setup_.backend.close_window(setup_.backend.context, window.handle));
  if (error == 0) window.handle = nullptr;
  return error;
}

int Windows::close(Window& window) {
  if (const int error = close_on_device(window)) return error;
  pool_.give_back(&window);
  ++counts_.windows_closed;
  return 0;
}

int Windows::close_all() {
  for (const auto& [list, count] :
       {std::pair(&clean_, &counts_.clean), std::pair(&parked_, &counts_.parked)}) {
    while (Window* window = list->take_first()) {
      if (const int error = close(*window)) {
        list->prepend(*window);
        return error;
      }
      --*count;
    }
  }
  return 0;
}

}  // namespace pinwatch::grants
