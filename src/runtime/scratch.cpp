#include "runtime/scratch.hpp"

#include <utility>

#include "runtime/system.hpp"

namespace fastconv {
namespace {

constexpr Index kCacheLine = 64;
constexpr bool kReuse = !kAddressSanitizer;  // a roomier block would hide an overrun
constexpr Index kLargestKept = 24 << 20;

struct Block {
  char* data = nullptr;
  Index capacity = 0;
};

// Scratch objects nest, so each depth keeps its own block.
struct Cache {
  static constexpr int kDepth = 5;
  Block blocks[kDepth];
  int depth = 0;
  ~Cache() {
    for (Block& block : blocks) os::release(block.data);
  }
};

thread_local Cache cache;

Block allocate(Index bytes) {
  // A working set near the size of L2 only fits if it is physically contiguous.
  const bool huge = kReuse && os::kHugePage && bytes >= os::kHugePage / 8;
  const Index alignment = huge ? os::kHugePage : kCacheLine;
  const Index capacity = (bytes / alignment + 1) * alignment;
  void* data = bytes < 0 ? nullptr : os::allocate(capacity, alignment);
  if (!data) return {};
  if (huge) os::prefer_huge_pages(data, capacity);
  return {static_cast<char*>(data), capacity};
}

}  // namespace

Scratch::Scratch(Index bytes) {
  Cache& own = cache;
  Block block = own.depth < Cache::kDepth ? std::exchange(own.blocks[own.depth], {}) : Block{};
  ++own.depth;
  if (block.capacity <= bytes) {
    os::release(block.data);
    block = allocate(bytes);
  }
  data = block.data;
  capacity_ = block.capacity;
}

Scratch::~Scratch() {
  Cache& own = cache;
  if (--own.depth < Cache::kDepth && kReuse && capacity_ <= kLargestKept) {
    own.blocks[own.depth] = {data, capacity_};
  } else {
    os::release(data);
  }
}

}  // namespace fastconv
