// The fixed half of a tile kernel. It follows the glue's scalar.h and the generator's definitions
// of kThreads, kExchangeBytes, kUsesWgmma, Index, Offset and Arguments.
//
// A block runs one program. A tile is an array of registers in each thread, as distribution.h
// describes, and every loop over one is unrolled. Accesses take up to 16 bytes, and a tile that is
// wholly inside its tensor skips the masks, so memory bounds a kernel without a dot as it does a
// copy. With one, the tensor cores and shared memory do.

#define KW_DEVICE __device__ __forceinline__

// Moves each bit of a number to the place that is listed for it, and drops those with -1.
template <int... kPlaces>
struct Bits {
  static constexpr int kCount = sizeof...(kPlaces);

  static KW_DEVICE unsigned Of([[maybe_unused]] unsigned number) {
    unsigned result = 0;
    ((result |= kPlaces < 0 ? 0 : (number & 1) << (kPlaces & 31), number >>= 1), ...);
    return result;
  }
};

// Threads that differ only in the bits kCopies hold the same elements.
template <typename RegisterBits, typename ThreadBits, unsigned kCopies>
struct Layout {
  static constexpr int kCount = 1 << RegisterBits::kCount;

  // The two parts of an element's position.
  static KW_DEVICE unsigned Thread() { return ThreadBits::Of(threadIdx.x); }
  static KW_DEVICE unsigned Register(int r) { return RegisterBits::Of(r); }
  // Its index along the axis that has `bits` from `shift` on.
  static KW_DEVICE unsigned At(int r, int shift, int bits) {
    return (Thread() >> shift) % (1U << bits) + (Register(r) >> shift) % (1U << bits);
  }
  static KW_DEVICE bool Writes() { return (threadIdx.x & kCopies) == 0; }
};

// For a dividend and a divisor below 2^31, where `reciprocal` is 2^62 / divisor + 1.
// Its leading 32 bits are enough, and a loop works them out only once.
KW_DEVICE unsigned Quotient(unsigned dividend, Unsigned reciprocal) {
  const int zeros = __clzll((reciprocal - 1) | 1U << 31);
  const unsigned leading = static_cast<unsigned>((reciprocal - 1) << zeros >> 32) + 1;
  return Unsigned{dividend} * leading >> (30 + zeros);
}

// Keeps the compiler from taking a sum apart, to join its terms with those of the next.
template <typename T>
KW_DEVICE T Sealed(T sum) {
  if constexpr (sizeof(T) == 4) asm("" : "+r"(sum));
  return sum;
}

template <auto kFunction, typename... T>
__device__ __noinline__ auto Outlined(T... operands) {
  return kFunction(operands...);
}

struct Place {
  Offset offset;
  bool inside;
};

template <int kBytes>
struct Word;
#define KW_WORD(Name)         \
  template <>                 \
  struct Word<sizeof(Name)> { \
    using Type = Name;        \
  }
KW_WORD(Uint8);
KW_WORD(Uint16);
KW_WORD(Uint32);
KW_WORD(uint2);
KW_WORD(uint4);
#undef KW_WORD

// Adjacent elements, which one instruction moves.
template <typename Stored, int kWidth>
union Vector {
  using Whole = typename Word<sizeof(Stored) * kWidth>::Type;

  Whole whole;
  Stored parts[kWidth];
  unsigned pairs[(sizeof(Whole) + 3) / 4];
};

// The first register of a vector whose registers are kStep apart.
template <int kWidth, int kStep>
KW_DEVICE int FirstOf(int vector) {
  return vector / kStep * kStep * kWidth + vector % kStep;
}

template <typename Stored>
inline constexpr bool kIsHalf = kSame<Stored, Float16> || kSame<Stored, Bfloat16>;

// Calls `move(vector, place)` for each of a thread's vectors.
template <int kCount, int kWidth, int kStep, typename Locate, typename Move>
KW_DEVICE void ForPlaces(bool interior, Locate locate, Move move) {
  if (interior) {
#pragma unroll
    for (int v = 0; v < kCount / kWidth; ++v) {
      move(v, Place{locate(FirstOf<kWidth, kStep>(v)).offset, true});
    }
  } else {
#pragma unroll
    for (int v = 0; v < kCount / kWidth; ++v) move(v, locate(FirstOf<kWidth, kStep>(v)));
  }
}

template <typename Stored, int kWidth, int kStep, typename T, int kCount, typename Locate>
KW_DEVICE void Load(T (&tile)[kCount], T fill, const void* tensor, bool interior, Locate locate) {
  using Whole = typename Vector<Stored, kWidth>::Whole;
  Vector<Stored, kWidth> vector;
#pragma unroll
  for (int i = 0; i < kWidth; ++i) vector.parts[i] = Narrow<Stored>(fill);
  Whole wholes[kCount / kWidth];
  ForPlaces<kCount, kWidth, kStep>(interior, locate, [&](int v, Place place) {
    wholes[v] = vector.whole;
    if (!place.inside) return;
    wholes[v] = *reinterpret_cast<const Whole*>(static_cast<const Stored*>(tensor) + place.offset);
  });
#pragma unroll
  for (int v = 0; v < kCount / kWidth; ++v) {
    vector.whole = wholes[v];
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      tile[FirstOf<kWidth, kStep>(v) + i * kStep] = Widen(vector.parts[i]);
    }
  }
}

template <typename Stored, int kWidth, int kStep, typename T, int kCount, typename Locate>
KW_DEVICE void Store(const T (&tile)[kCount], void* tensor, bool interior, Locate locate) {
  using Whole = typename Vector<Stored, kWidth>::Whole;
  Whole wholes[kCount / kWidth];
#pragma unroll
  for (int v = 0; v < kCount / kWidth; ++v) {
    const int first = FirstOf<kWidth, kStep>(v);
    Vector<Stored, kWidth> vector;
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      if constexpr (!kIsHalf<Stored> || kWidth == 1) {
        vector.parts[i] = Narrow<Stored>(tile[first + i * kStep]);
      } else if (i % 2 == 1) {
        vector.pairs[i / 2] =
            ToPair<Stored>(tile[first + (i - 1) * kStep], tile[first + i * kStep]);
      }
    }
    wholes[v] = vector.whole;
  }
  ForPlaces<kCount, kWidth, kStep>(interior, locate, [&](int v, Place place) {
    if (!place.inside) return;
    *reinterpret_cast<Whole*>(static_cast<Stored*>(tensor) + place.offset) = wholes[v];
  });
}

// Calls `visit(r, cell)` for the registers whose elements pass through shared memory in a round.
template <typename L, typename T, typename Visit>
KW_DEVICE void ForCells(unsigned round, char* shared, Visit visit) {
  constexpr unsigned kRoom = kExchangeBytes / sizeof(T);
  // Gaps spread the lanes over the banks, whichever bits they have.
  const auto spaced = [](unsigned position) { return position + position / 32 + position / 1024; };
  const unsigned by_registers = L::Register(~0) / kRoom;
  if (L::Thread() / kRoom != (round & ~by_registers)) return;
  T* const own = reinterpret_cast<T*>(shared) + spaced(L::Thread() % kRoom);
#pragma unroll
  for (int r = 0; r < L::kCount; ++r) {
    if (L::Register(r) / kRoom == (round & by_registers))
      visit(r, own[spaced(L::Register(r) % kRoom)]);
  }
}

// Deals a tile of kElements out anew, in as many rounds as shared memory needs.
template <typename From, typename To, unsigned kElements, typename T>
KW_DEVICE void Exchange(T (&to)[To::kCount], const T (&from)[From::kCount], char* shared) {
#pragma unroll
  for (unsigned round = 0; round * kExchangeBytes < kElements * sizeof(T); ++round) {
    __syncthreads();
    if (From::Writes()) ForCells<From, T>(round, shared, [&](int r, T& cell) { cell = from[r]; });
    __syncthreads();
    ForCells<To, T>(round, shared, [&](int r, T& cell) { to[r] = cell; });
  }
}

// Kept gives a register's total. The axis also has the bits kLanes and Warps of a thread's number.
// `counts(r)` is false for padding. Every thread combines in one order, so that copies stay equal.
template <typename Reduction, typename Kept, unsigned kLanes, typename Warps, typename T,
          int kTotals, int kCount, typename Counts>
KW_DEVICE void Reduce(T (&totals)[kTotals], const T (&tile)[kCount], char* shared, Counts counts) {
#pragma unroll
  for (int i = 0; i < kTotals; ++i) totals[i] = Reduction::template Start<T>();
#pragma unroll
  for (int r = 0; r < kCount; ++r) {
    if (counts(r)) totals[Kept::Of(r)] = Reduction::Combine(totals[Kept::Of(r)], tile[r]);
  }
#pragma unroll
  for (unsigned lane = 1; lane < 32; lane *= 2) {
#pragma unroll
    for (int i = 0; i < ((kLanes & lane) != 0 ? kTotals : 0); ++i) {
      totals[i] = Reduction::Combine(totals[i], __shfl_xor_sync(~0U, totals[i], lane));
    }
  }
  if constexpr (Warps::kCount > 0) {
    constexpr int kRoom = kExchangeBytes / sizeof(T) / kThreads;
    constexpr int kAtOnce = kTotals < kRoom ? kTotals : kRoom;
    T* const cells = reinterpret_cast<T*>(shared);
    const unsigned leader = threadIdx.x & ~Warps::Of(~0U);
#pragma unroll
    for (int first = 0; first < kTotals; first += kAtOnce) {
      __syncthreads();
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) cells[i * kThreads + threadIdx.x] = totals[first + i];
      __syncthreads();
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        T total = cells[i * kThreads + leader];
#pragma unroll
        for (int warp = 1; warp < 1 << Warps::kCount; ++warp) {
          total = Reduction::Combine(total, cells[i * kThreads + leader + Warps::Of(warp)]);
        }
        totals[first + i] = total;
      }
    }
  }
}

// c += a b without tensor cores, through shared memory. The sizes are given as bits, and `depth` is
// that of k without its padding.
template <typename C, typename A, typename B, int kM, int kN, int kK, typename T>
KW_DEVICE void AddProduct(T (&c)[C::kCount], const T (&a)[A::kCount], const T (&b)[B::kCount],
                          char* shared, int depth) {
  const auto a_at = [&](unsigned m, unsigned k) -> T& {
    return reinterpret_cast<T*>(shared)[(k << kM) + (m ^ k % (kM < 5 ? 1 << kM : 32))];
  };
  const auto b_at = [&](unsigned k, unsigned n) -> T& {
    return reinterpret_cast<T*>(shared)[(1 << (kM + kK)) + (k << kN) + n];
  };
  __syncthreads();
#pragma unroll
  for (int r = 0; r < A::kCount; ++r) {
    if (A::Writes()) a_at(A::At(r, kK, kM), A::At(r, 0, kK)) = a[r];
  }
#pragma unroll
  for (int r = 0; r < B::kCount; ++r) {
    if (B::Writes()) b_at(B::At(r, kN, kK), B::At(r, 0, kN)) = b[r];
  }
  __syncthreads();
#pragma unroll 2
  for (int k = 0; k < depth; ++k) {
#pragma unroll
    for (int r = 0; r < C::kCount; ++r)
      c[r] += a_at(C::At(r, kN, kM), k) * b_at(k, C::At(r, 0, kN));
  }
}

KW_DEVICE void CommitCopies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all but the latest kPending groups of copies, in every thread.
template <int kPending>
KW_DEVICE void AwaitCopies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
  if constexpr (kUsesWgmma) asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  __syncthreads();
}

// A block of 16 by 16 of a dot's first or second operand is four matrices of 8 by 8, in the order
// that mma.sync takes them. These say which half of m or n, and which of k, a matrix is in.
template <int kSide>
KW_DEVICE int OuterHalf(int matrix) {
  return matrix >> kSide & 1;
}
template <int kSide>
KW_DEVICE int InnerHalf(int matrix) {
  return OuterHalf<1 - kSide>(matrix);
}

// Slots in shared memory for a 16-bit matrix on its way to the tensor cores. Its columns are the
// axis that is contiguous in the tensor, which is the tile's first if kSwapped. L says which thread
// copies what. Pieces of 16 bytes change places within a row, so that ldmatrix has no conflicts.
// Rows of over 64 elements are cut into slabs of that width, which is the form that wgmma reads.
template <typename L, int kWidth, int kStep, int kRowBits, int kColumnBits, bool kSwapped>
struct Stage {
  // Starts a copy, which is done after Put, CommitCopies and AwaitCopies. Outside the tensor it
  // gives zeros.
  template <typename Locate>
  KW_DEVICE void Fetch(int slot, const void* tensor, bool interior, Locate locate) {
    ForPlaces<L::kCount, kWidth, kStep>(interior, locate, [&](int v, Place place) {
      const Uint16* const source =
          static_cast<const Uint16*>(tensor) + (place.inside ? place.offset : 0);
      if constexpr (kWidth == 1) {
        held[v] = 0;
        if (place.inside) held[v] = *source;
      } else if (L::Writes()) {
        const unsigned target = __cvta_generic_to_shared(Cell(slot, FirstOf<kWidth, kStep>(v)));
        const unsigned bytes = place.inside ? 2 * kWidth : 0;
        if constexpr (kWidth == 8) {
          asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(target), "l"(source),
                       "r"(bytes)
                       : "memory");
        } else {
          asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(target), "l"(source),
                       "n"(2 * kWidth), "r"(bytes)
                       : "memory");
        }
      }
    });
  }

  // Single elements are too small for cp.async, so they wait in registers until this.
  KW_DEVICE void Put(int slot) {
    if constexpr (kWidth == 1) {
#pragma unroll
      for (int r = 0; r < L::kCount; ++r) {
        if (L::Writes()) *reinterpret_cast<Uint16*>(Cell(slot, r)) = held[r];
      }
    }
  }

  // The fragments for MultiplyBlocks of a warp whose rows or columns start at `origin`.
  template <int kSide, bool kRowsAreOuter>
  KW_DEVICE auto Fragments(int slot, unsigned origin) const {
    // Each eight lanes name the rows of one matrix.
    const unsigned matrix = threadIdx.x % 32 / 8;
    const unsigned across = origin + 8 * OuterHalf<kSide>(matrix);
    const unsigned along = 8 * InnerHalf<kSide>(matrix);
    const unsigned own = kRowsAreOuter ? Byte(across + threadIdx.x % 8, along)
                                       : Byte(along + threadIdx.x % 8, across);
    const unsigned start = __cvta_generic_to_shared(memory + slot * kSlotBytes);
    return [=](int outer, int k, unsigned(&f)[4]) {
      if constexpr (kRowsAreOuter) {
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(f[0]), "=r"(f[1]), "=r"(f[2]), "=r"(f[3])
                     : "r"(start + Join(own, Byte(16 * outer, 16 * k)))
                     : "memory");
      } else {
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(f[0]), "=r"(f[1]), "=r"(f[2]), "=r"(f[3])
                     : "r"(start + Join(own, Byte(16 * k, 16 * outer)))
                     : "memory");
      }
    };
  }

  static constexpr unsigned kSlotBytes = 2U << (kRowBits + kColumnBits);
  static constexpr int kSlabBits = kColumnBits < 6 ? kColumnBits : 6;
  static constexpr unsigned kSlabBytes = 2U << (kRowBits + kSlabBits);

  static KW_DEVICE unsigned Byte(unsigned row, unsigned column) {
    const unsigned plain = 2 * (row << kSlabBits | column % (1U << kSlabBits));
    return (column >> kSlabBits) * kSlabBytes +
           (plain ^ (plain >> 7) % (1U << (kSlabBits - 3)) * 16);
  }
  static KW_DEVICE unsigned ByteOf(unsigned position) {
    return kSwapped ? Byte(position % (1U << kRowBits), position >> kRowBits)
                    : Byte(position >> kColumnBits, position % (1U << kColumnBits));
  }
  // The byte of two positions with no bit in common, in a form that has a constant offset.
  static KW_DEVICE unsigned Join(unsigned own, unsigned known) {
    return (own ^ (known & 0x70)) + (known & ~0x70U);
  }
  KW_DEVICE char* Cell(int slot, int r) const {
    return memory + slot * kSlotBytes + Join(ByteOf(L::Thread()), ByteOf(L::Register(r)));
  }

  char* memory;
  Uint16 held[kWidth == 1 ? L::kCount : 1];
};

// The fragments for MultiplyBlocks of a tile whose registers have these strides.
template <typename Stored, int kSide, int kOuterStride, int kInnerStride, int kCount>
KW_DEVICE auto Fragments(const float (&tile)[kCount]) {
  return [&](int outer, int k, unsigned(&f)[4]) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int r = (2 * outer + OuterHalf<kSide>(i)) * kOuterStride +
                    (4 * k + 2 * InnerHalf<kSide>(i)) * kInnerStride;
      f[i] = ToPair<Stored>(tile[r], tile[r + kInnerStride]);
    }
  };
}

// c += a b for a warp's kM by kN blocks of 16 by 16, with kK along the sum. `a(m, k, f)` and
// `b(n, k, f)` give a block's four matrices.
template <typename Stored, int kM, int kN, int kK, typename A, typename B>
KW_DEVICE void MultiplyBlocks(float (&c)[8 * kM * kN], A a, B b) {
#pragma unroll
  for (int k = 0; k < kK; ++k) {
    unsigned rows[kM][4];
#pragma unroll
    for (int m = 0; m < kM; ++m) a(m, k, rows[m]);
#pragma unroll
    for (int n = 0; n < kN; ++n) {
      unsigned columns[4];
      b(n, k, columns);
#pragma unroll
      for (int i = 0; i < 2 * kM; ++i) {
        const int m = i / 2;
        const int upper = 8 * kN * m + 4 * n + i % 2 * 2;
        const int lower = upper + 4 * kN;
#define KW_MMA(type)                                                                    \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                   \
               ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"   \
               : "+f"(c[upper]), "+f"(c[upper + 1]), "+f"(c[lower]), "+f"(c[lower + 1]) \
               : "r"(rows[m][0]), "r"(rows[m][1]), "r"(rows[m][2]), "r"(rows[m][3]),    \
                 "r"(columns[i % 2 * 2]), "r"(columns[i % 2 * 2 + 1]))
        if constexpr (kSame<Stored, Float16>) {
          KW_MMA("f16");
        } else {
          KW_MMA("bf16");
        }
#undef KW_MMA
      }
    }
  }
}
