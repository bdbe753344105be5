#include "tools/analysis/lines.h"

#include <fmt/format.h>
#include <unistd.h>

#include <array>
#include <memory>

#include "base/linux/descriptor.h"
#include "trace/line.h"

namespace pinwatch::tool {
namespace {

using namespace std::string_view_literals;

struct Compression {
  std::string_view magic;
  std::string_view name;
  std::string_view command;
};
constexpr auto kCompressions = std::to_array<Compression>({{"\x1f\x8b", "gzip", "zcat"},
                                                           {"\x28\xb5\x2f\xfd", "zstd", "zstdcat"},
                                                           {"\xfd\x37zXZ\0"sv, "xz", "xzcat"},
                                                           {"BZh", "bzip2", "bzcat"},
                                                           {"\x04\x22\x4d\x18", "lz4", "lz4cat"},
                                                           {"PK\x03\x04", "zip", "unzip -p"}});

void refuse_if_compressed(std::string_view start, const std::string& path, ExitStatus status) {
  for (const auto& [magic, name, command] : kCompressions) {
    if (!start.starts_with(magic)) continue;
    throw Failure(
        status, fmt::format("{} is compressed with {}; pipe it through {}, and give - as the file",
                            path, name, command));
  }
}

}  // namespace

void for_each_line(const std::string& path, ExitStatus status,
                   const std::function<void(std::string_view line, uint64_t number)>& take,
                   const std::function<void(size_t bytes)>& progress) {
  const Descriptor file = path == "-" ? Descriptor(sys::status(SYS_dup, STDIN_FILENO))
                                      : Descriptor::open(path.c_str(), O_RDONLY);
  if (!file.valid()) throw Failure(status, "cannot read " + path, -file.get());
  constexpr size_t kRoom = trace::kLongestLine + 2;  // with its CRLF
  // It is not zeroed, which would take longer than to read the trace of one rank in 100,000.
  using Buffer = std::array<char, kRoom + kBytesAfterLine>;
  const std::unique_ptr<Buffer> storage(new Buffer);
  Buffer& buffer = *storage;
  uint64_t number = 0;
  const auto next = [&](std::string_view line) {
    ++number;
    if (line.starts_with("\xef\xbb\xbf")) line.remove_prefix(3);  // files may have been joined
    if (line.starts_with("\xff\xfe") || line.starts_with("\xfe\xff")) {
      throw BadLine("it is UTF-16, not UTF-8");
    }
    if (line.find_first_not_of(" \t\r\n") != std::string_view::npos) take(line, number);
  };
  try {
    for (size_t kept = 0;;) {
      const ssize_t bytes = read(file.get(), &buffer[kept], kRoom - kept);
      if (bytes < 0) throw Failure(status, "cannot read " + path, errno);
      std::string_view rest(buffer.data(), kept + static_cast<size_t>(bytes));
      if (number == 0) refuse_if_compressed(rest, path, status);
      if (bytes == 0) return next(rest);
      for (size_t end = 0; (end = rest.find('\n')) != std::string_view::npos;
           rest.remove_prefix(end + 1)) {
        next(rest.substr(0, end + 1));
      }
      kept = rest.size();
      if (kept == kRoom) ++number, throw BadLine("it is longer than 1 MiB");
      std::memmove(buffer.data(), rest.data(), kept);
      if (progress) progress(static_cast<size_t>(bytes));
    }
  } catch (const BadLine& bad) {
    throw Failure(status, fmt::format("{}:{}: {}", path, number, bad.what()));
  }
}

}  // namespace pinwatch::tool
