// Dots on Hopper's wgmma, whose operands both stay in shared memory. It follows prelude.cuh, in the
// kernels that need it.

// Keeps the compiler from moving the use of sums across a neighbouring wait or fence.
template <int kCount>
KW_DEVICE void Pin(float (&c)[kCount]) {
#pragma unroll
  for (int r = 0; r < kCount; ++r) asm volatile("" : "+f"(c[r])::"memory");
}

// The part of a Stage's slot that a warpgroup multiplies: its rows or columns from `origin` on.
template <typename S, bool kRowsAreOuter>
struct GroupOperand {
  static constexpr int kTransposed = !kRowsAreOuter;

  KW_DEVICE GroupOperand(const S& stage, int slot, unsigned origin) {
    const unsigned slot_start = __cvta_generic_to_shared(stage.memory + slot * S::kSlotBytes);
    // From lane 0, so that the compiler keeps it in a uniform register.
    start = __shfl_sync(~0U, slot_start + Byte(origin, 0), 0) / 16;
  }

  // The descriptor: rows of 128 bytes are swizzled, in groups of eight and in slabs.
  KW_DEVICE Unsigned At(int outer, int k) const {
    constexpr Unsigned kLayout = 1ULL << 62 | 1024ULL / 16 << 32;
    return kLayout | (start + (Byte(outer, k) / 16 + (S::kSlabBytes / 16 << 16)));
  }

  static KW_DEVICE unsigned Byte(unsigned outer, unsigned k) {
    return kRowsAreOuter ? S::Byte(outer, k) : S::Byte(k, outer);
  }

  unsigned start;
};

#define KW_SUM(i) \
  "+f"(upper[2 * (i)]), "+f"(upper[2 * (i) + 1]), "+f"(lower[2 * (i)]), "+f"(lower[2 * (i) + 1])
#define KW_SUMS(i)                                                                                \
  KW_SUM(i), KW_SUM((i) + 1), KW_SUM((i) + 2), KW_SUM((i) + 3), KW_SUM((i) + 4), KW_SUM((i) + 5), \
      KW_SUM((i) + 6), KW_SUM((i) + 7)
#define KW_NAMES                                                                                \
  "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, " \
  "%20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define KW_WGMMA(type)                                                                     \
  if constexpr (kColumns == 64) {                                                          \
    asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32." type "." type " " KW_NAMES  \
                 "}, %32, %33, 1, 1, 1, %34, %35;"                                         \
                 : KW_SUMS(0)                                                              \
                 : "l"(a), "l"(b), "n"(kTransposedA), "n"(kTransposedB));                  \
  } else {                                                                                 \
    asm volatile(                                                                          \
        "wgmma.mma_async.sync.aligned.m64n128k16.f32." type "." type " " KW_NAMES          \
        ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47" \
        ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63" \
        "}, %64, %65, 1, 1, 1, %66, %67;"                                                  \
        : KW_SUMS(0), KW_SUMS(8)                                                           \
        : "l"(a), "l"(b), "n"(kTransposedA), "n"(kTransposedB));                           \
  }

// For 64 rows by 64 or 128 columns, of which a thread has two rows.
template <typename Stored, int kColumns, int kTransposedA, int kTransposedB>
KW_DEVICE void StartGroupBlock(float* upper, float* lower, Unsigned a, Unsigned b) {
  if constexpr (kSame<Stored, Float16>) {
    KW_WGMMA("f16")
  } else {
    KW_WGMMA("bf16")
  }
}

#undef KW_WGMMA
#undef KW_NAMES
#undef KW_SUMS
#undef KW_SUM

// Starts c += a b for a warpgroup's kM rows and kN columns. Nothing may touch c until it is
// finished.
template <typename Stored, int kM, int kN, int kK, typename A, typename B>
KW_DEVICE void StartGroupProduct(float (&c)[kM * kN / 128], const A& a, const B& b) {
  constexpr int kColumns = kN == 64 ? 64 : 128;
  Pin(c);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
  for (int k = 0; k < kK; k += 16) {
#pragma unroll
    for (int block = 0; block < kM / 64 * (kN / kColumns); ++block) {
      const int m = block / (kN / kColumns) * 64;
      const int n = block % (kN / kColumns) * kColumns;
      float* const upper = c + m * kN / 128 + n / 4;
      StartGroupBlock<Stored, kColumns, A::kTransposed, B::kTransposed>(upper, upper + kN / 4,
                                                                        a.At(m, k), b.At(n, k));
    }
  }
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int kCount>
KW_DEVICE void FinishGroupProduct(float (&c)[kCount]) {
  asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
  Pin(c);
}
