// A test matrix of any storage type, between two pages that fault when they are touched.
#pragma once

#if defined(_WIN32)
#define NOMINMAX
#define WIN32_LEAN_AND_MEAN
#include <windows.h>
#else
#include <sys/mman.h>
#endif

#include <cmath>
#include <cstring>
#include <random>

#include "fused_xent/fused_xent.h"

class GuardedMatrix {
  using Type = fused_xent::Type;
  static constexpr long kGuard = 1 << 16;  // a multiple of every platform's page size

 public:
  // The layout is random, and so is the end at which the matrix touches a guard.
  GuardedMatrix(Type type, long rows, long classes, std::mt19937& random)
      : type_(type),
        size_(type == Type::float64   ? 8
              : type == Type::float32 ? 4
                                      : 2) {
    const long layout = random() % 6, gap = random() % 4 == 0;
    class_step_ = layout == 0 ? rows + gap : layout == 1 ? 2 : 1;
    row_step_ = layout == 0 ? 1 : classes * class_step_ + gap;
    const long bytes = ((rows - 1) * row_step_ + (classes - 1) * class_step_ + 1) * size_;
    const long usable = (bytes + kGuard - 1) / kGuard * kGuard;
    mapped_ = usable + 2 * kGuard;
#if defined(_WIN32)
    base_ = static_cast<char*>(VirtualAlloc(nullptr, mapped_, MEM_RESERVE, PAGE_NOACCESS));
    VirtualAlloc(base_ + kGuard, usable, MEM_COMMIT, PAGE_READWRITE);
#else
    base_ =
        static_cast<char*>(mmap(nullptr, mapped_, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
    mprotect(base_ + kGuard, usable, PROT_READ | PROT_WRITE);
#endif
    data_ = base_ + kGuard + (random() % 4 ? usable - bytes : 0);
  }
  GuardedMatrix(const GuardedMatrix&) = delete;
#if defined(_WIN32)
  ~GuardedMatrix() { VirtualFree(base_, 0, MEM_RELEASE); }
#else
  ~GuardedMatrix() { munmap(base_, mapped_); }
#endif

  template <class Void>
  operator fused_xent::BasicMatrix<Void>() const {
    return {data_, type_, row_step_, class_step_};
  }

  double get(long row, long cls) const {
    const char* at = address(row, cls);
    if (size_ == 2) return decode(read<std::uint16_t>(at));
    return size_ == 4 ? read<float>(at) : read<double>(at);
  }

  // Stores a value near `x`.
  void set(long row, long cls, double x) {
    std::uint16_t half = 0;
    for (int bit = 0x4000; size_ == 2 && bit; bit /= 2) {
      if (decode(half | bit) <= std::fabs(x)) half |= bit;
    }
    if (std::isnan(x)) half = 0x7fff;
    if (x < 0) half |= 0x8000;
    const float single = static_cast<float>(x);
    const void* sources[] = {&half, &single, &x};
    std::memcpy(address(row, cls), sources[size_ / 4], size_);
  }

  // The most that rounding to a half type may move `x`.
  double rounding(double x) const {
    if (size_ != 2) return 0;
    return type_ == Type::float16 ? std::fmax(std::fabs(x) * 0x1p-11, 0x1p-25)
                                  : std::fabs(x) * 0x1p-8;
  }

 private:
  template <class T>
  static T read(const char* at) {
    T value;
    std::memcpy(&value, at, sizeof value);
    return value;
  }

  char* address(long row, long cls) const {
    return data_ + (row * row_step_ + cls * class_step_) * size_;
  }

  double decode(unsigned half) const {
    const int bits = type_ == Type::float16 ? 10 : 7, bias = (0x4000 >> bits) - 1;
    const int exponent = (half & 0x7fff) >> bits, fraction = half & ((1 << bits) - 1);
    double size =
        std::ldexp(fraction + (exponent ? 1 << bits : 0), (exponent ? exponent : 1) - bias - bits);
    if (exponent == 2 * bias + 1) size = fraction ? NAN : INFINITY;
    return half & 0x8000 ? -size : size;
  }

  Type type_;
  long size_, class_step_, row_step_, mapped_;
  char *base_, *data_;
};
