#include "base/linux/mappings.h"

#include <linux/ioctl.h>
#include <sys/sysmacros.h>

#include <cerrno>
#include <charconv>
#include <optional>

namespace pinwatch {
namespace {

// The argument of PROCMAP_QUERY, which the headers of Linux 6.1 lack.
struct Query {
  uint64_t size, flags, address;
  uint64_t start, end, permissions, page_size, offset, inode;
  uint32_t device_major, device_minor, name_size, build_id_size;
  uint64_t name, build_id;
};
constexpr unsigned long kQueryRequest = _IOWR('f', 17, Query);
constexpr uint64_t kReadable = 1, kWritable = 2, kExecutable = 4, kShared = 8,
                   kCoveringOrNext = 0x10;

constexpr const char* kPath = "/proc/thread-self/maps";  // /proc/self is empty once main has ended

constinit KeptDescriptor kept;
constinit std::atomic<bool> no_query{false};  // relaxed

Backing classify(std::string_view name, const Mapping& mapping) {
  if (name.starts_with("/SYSV")) return Backing::kSystemV;  // its inode is its id, which can be 0
  if (mapping.inode == 0) return name.starts_with("[v") ? Backing::kDevice : Backing::kAnonymous;
  if (name.starts_with("/dev/zero") || name.starts_with("/anon_hugepage") ||
      name.starts_with("[anon_shmem:")) {
    return mapping.shared ? Backing::kSharedAnonymous : Backing::kAnonymous;
  }
  if (name.starts_with("/dev/shm/") || name.starts_with("/dev/hugepages")) return Backing::kFile;
  const bool device = !name.starts_with('/') || name.starts_with("/dev/") ||
                      name.starts_with("/sys/") || name.starts_with("/dmabuf");
  return device ? Backing::kDevice : Backing::kFile;
}

void describe_file(std::string_view name, uint64_t major, uint64_t minor, Mapping& mapping) {
  mapping.backing = classify(name, mapping);
  const bool may_be_on_disk = mapping.backing == Backing::kFile && !name.starts_with("/memfd:") &&
                              !name.starts_with("/dev/");
  mapping.device =
      may_be_on_disk ? makedev(static_cast<unsigned>(major), static_cast<unsigned>(minor)) : 0;
}

std::string_view take_field(std::string_view& line, char separator) {
  const size_t length = std::min(line.find(separator), line.size());
  const std::string_view field(line.data(), length);
  line.remove_prefix(std::min(line.find_first_not_of(separator, length), line.size()));
  return field;
}

uint64_t to_number(std::string_view text, int base) {
  uint64_t value = 0;
  std::from_chars(text.begin(), text.end(), value, base);
  return value;
}

}  // namespace

void MappingReader::keep_descriptor() {
  if (no_query.load(std::memory_order_relaxed) || kept.still_ours()) return;
  kept.keep(Descriptor::open(kPath, O_RDONLY));
  Mapping first;
  MappingReader().query(0, first);  // which finds out whether the kernel has the request
}

void MappingReader::drop_descriptor() { kept.close_if_ours(); }

bool MappingReader::must_read_text() { return no_query.load(std::memory_order_relaxed); }

bool MappingReader::are_alike(Range pages) {
  MappingReader reader;
  reader.own_ = Descriptor::open("/proc/thread-self/smaps", O_RDONLY);
  std::optional<std::array<uint64_t, 3>> first;
  Mapping mapping;
  for (Range rest = pages; !rest.empty(); rest = rest.after(mapping.range)) {
    if (reader.parse(rest.start, mapping) != 0 || mapping.range.start > rest.start) return false;
    std::string_view line;
    while (!line.starts_with("VmFlags:")) {
      if (reader.read_line(line) != 0) return false;
    }
    uint64_t flags = 0;
    while (!line.empty()) {
      const std::string_view flag = take_field(line, ' ');
      if (flag != "uw") flags += std::hash<std::string_view>()(flag);
    }
    const uint64_t base = mapping.inode != 0 ? mapping.range.start - mapping.offset : 0;
    const std::array kind{flags, mapping.inode, base};
    if (first.value_or(kind) != kind) return false;
    first = kind;
  }
  return true;
}

int MappingReader::find(uintptr_t address, Mapping& mapping) {
  if (!reads_text_) {
    const int result = query(address, mapping);
    if (result == 0 || result == -ENOENT) return result;
    reads_text_ = true;
  }
  return parse(address, mapping);
}

int MappingReader::open_own() {
  if (!own_.valid()) own_ = Descriptor::open(kPath, O_RDONLY);
  if (own_.valid()) return 0;
  return own_.get() == -ENOENT ? -ENOSYS : own_.get();
}

int MappingReader::query(uintptr_t address, Mapping& mapping) {
  Query query{};
  const auto ask = [&](int descriptor) {
    query = {};
    query.size = sizeof(query);
    query.flags = kCoveringOrNext;
    query.address = address;
    query.name = address_of(buffer_.data());
    query.name_size = static_cast<uint32_t>(buffer_.size());
    return sys::status(SYS_ioctl, descriptor, kQueryRequest, &query);
  };
  int result = own_.valid() || kept.get() < 0 ? -EBADF : ask(kept.get());
  if (result != 0 && result != -ENOENT) {
    if (const int error = open_own()) return error;
    result = ask(own_.get());
    if (result == -ENOTTY) no_query.store(true, std::memory_order_relaxed);
  }
  if (result != 0) return result;
  mapping = {.range = {query.start, query.end},
             .inode = query.inode,
             .offset = query.offset,
             .readable = (query.permissions & kReadable) != 0,
             .writable = (query.permissions & kWritable) != 0,
             .executable = (query.permissions & kExecutable) != 0,
             .shared = (query.permissions & kShared) != 0};
  describe_file({buffer_.data(), std::max(query.name_size, 1U) - 1}, query.device_major,
                query.device_minor, mapping);
  return 0;
}

int MappingReader::read_line(std::string_view& line) {
  size_t length = 0;
  while (true) {
    if (unread_.empty()) {
      const long count = sys::call(SYS_read, own_.get(), buffer_.data(), buffer_.size());
      if (count == -EINTR) continue;
      if (count <= 0) return count == 0 ? -ENOENT : static_cast<int>(count);
      unread_ = {buffer_.data(), static_cast<size_t>(count)};
    }
    const char next = unread_.front();
    unread_.remove_prefix(1);
    if (next == '\n') break;
    if (length < line_.size()) line_[length++] = next;
  }
  line = {line_.data(), length};
  return 0;
}

int MappingReader::parse(uintptr_t address, Mapping& mapping) {
  if (const int error = open_own()) return error;
  std::string_view line;
  do {
    if (const int error = read_line(line)) return error;
    mapping.range.start = to_number(take_field(line, '-'), 16);
    mapping.range.end = to_number(take_field(line, ' '), 16);
  } while (mapping.range.end <= address);
  const std::string_view permissions = take_field(line, ' ');
  mapping.readable = permissions.starts_with('r');
  mapping.writable = permissions.find('w') != std::string_view::npos;
  mapping.executable = permissions.find('x') != std::string_view::npos;
  mapping.shared = permissions.ends_with('s');
  mapping.offset = to_number(take_field(line, ' '), 16);
  const uint64_t major = to_number(take_field(line, ':'), 16);
  const uint64_t minor = to_number(take_field(line, ' '), 16);
  mapping.inode = to_number(take_field(line, ' '), 10);
  describe_file(line, major, minor, mapping);
  return 0;
}

}  // namespace pinwatch
