// The fixed half of a fused kernel. Only NVRTC compiles it, after scalar.h and the generator's
// definitions of kBlockThreads, kAccesses, kConstants, kRowRank and kColumnRank.
//
// A team of 1 to kBlockThreads lanes sweeps a row once for each phase, kWidth columns to a lane at
// a time, and reduces by shuffles. A short row is held in registers between the sweeps, and
// a long one is found again in L1 or L2, so memory bounds it as it does a copy. Where rows are too
// few to fill the card, several teams share one; then each phase is a launch, and the teams' totals
// pass through the workspace. There are no atomics.
//
// Sizes, strides and constants are arguments, so one kernel serves every shape.

using namespace kernelwire::glue::scalar;

template <int kRank>
struct Axes {
  Signed count;
  Signed rank;
  // The innermost first.
  Signed sizes[kRank];
  Signed strides[kAccesses][kRank];

  // Adds to each access's offset that of a position, in units of kWidth innermost elements.
  template <int kWidth>
  __device__ void Advance(Unsigned position, Signed (&offsets)[kAccesses]) const {
#pragma unroll
    for (int axis = 0; axis < kRank; ++axis) {
      const bool outermost = axis + 1 == kRank || axis + 1 == rank;
      const Unsigned size = sizes[axis] / (axis == 0 ? kWidth : 1);
      Unsigned index = position;
      if (!outermost) {
        position /= size;
        index -= position * size;
      }
      if (axis == 0) index *= kWidth;
#pragma unroll
      for (int i = 0; i < kAccesses; ++i) offsets[i] += index * strides[i][axis];
      if (outermost) break;
    }
  }
};

// launches.cc writes this word by word.
struct Arguments {
  // The lanes of a team, as a power of two, and the teams of a row.
  Signed team_bits;
  Signed shares;
  // With more than one split, this launch sweeps only `phase`.
  Signed splits;
  Signed phase;
  // [reductions, splits, rows].
  Unsigned* partials;
  Axes<kRowRank> rows;
  Axes<kColumnRank> columns;
  void* addresses[kAccesses];
  Unsigned constants[kConstants];
};

// What one access moves.
template <typename T, int kCount>
struct alignas(sizeof(T) * kCount < 16 ? sizeof(T) * kCount : 16) Pack {
  __device__ auto Get(int i) const { return Widen(parts[i]); }
  template <typename Register>
  __device__ void Set(int i, Register value) {
    parts[i] = Narrow<T>(value);
  }
  template <int kPeriod>
  __device__ void Repeat(const T* source) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) parts[i] = source[i % kPeriod];
  }

  T parts[kCount];
};

// 16-bit floats stay in pairs, which take half the registers and conversions. Left to itself, the
// compiler splits them right after each load, and so waits for one load before it starts the next.
template <typename T, int kCount>
  requires(kCount > 1 && (kSame<T, Float16> || kSame<T, Bfloat16>))
struct alignas(2 * kCount) Pack<T, kCount> {
  __device__ float Get(int i) const {
    return Widen(static_cast<T>(pairs[i / 2] >> i % 2 * 16 & 0xffff));
  }
  // In the order of `i`.
  template <typename Register>
  __device__ void Set(int i, Register value) {
    unsigned& pair = pairs[i / 2];
    const float single = ToSingle(value);
    pair = i % 2 == 0 ? ToBits(single) : ToPair<T>(FromBits(pair), single);
  }
  template <int kPeriod>
  __device__ void Repeat(const T* source) {
#pragma unroll
    for (unsigned& pair : pairs) pair = static_cast<unsigned>(*source) * 0x10001;
  }

  unsigned pairs[kCount / 2];
};

template <typename T>
__device__ T Constant(Unsigned bits) {
  if constexpr (kSame<T, float>) {
    return FromBits(bits);
  } else if constexpr (kSame<T, double>) {
    return __longlong_as_double(bits);
  } else {
    return bits;
  }
}

// A place in every access.
struct Cursor {
  // kWidth elements of kParts each. With more than one, the innermost stride is 1 or 0.
  template <typename T, int kParts, int kWidth>
  __device__ Pack<T, kParts * kWidth> Read(int access) const {
    const T* const source = Address<T, kParts>(access);
    if (kWidth == 1 || arguments.columns.strides[access][0] != 0) {
      return *reinterpret_cast<const Pack<T, kParts * kWidth>*>(source);
    }
    Pack<T, kParts * kWidth> pack;
    pack.template Repeat<kParts>(source);
    return pack;
  }

  template <int kParts, typename T, int kCount>
  __device__ void Write(int access, const Pack<T, kCount>& pack) const {
    *reinterpret_cast<Pack<T, kCount>*>(Address<T, kParts>(access)) = pack;
  }

  __device__ Signed Offset(int access, int column) const {
    return offsets[access] + column * arguments.columns.strides[access][0];
  }

  template <typename T, int kParts>
  __device__ T* Address(int access) const {
    return static_cast<T*>(arguments.addresses[access]) + offsets[access] * kParts;
  }

  const Arguments& arguments;
  Signed offsets[kAccesses];
};

// A step of a held row, whose accesses all have an innermost stride of 1.
struct HeldCursor {
  template <typename T, int kParts, int kWidth>
  __device__ Pack<T, kParts * kWidth> Read(int access) const {
    return reinterpret_cast<const Pack<T, kParts * kWidth>*>(row.Address<T, kParts>(access))[step];
  }

  template <int kParts, typename T, int kCount>
  __device__ void Write(int access, const Pack<T, kCount>& pack) const {
    reinterpret_cast<Pack<T, kCount>*>(row.Address<T, kParts>(access))[step] = pack;
  }

  const Cursor& row;
  unsigned step;
};

// A row that is held has one team and one axis of columns.
template <int kWidth, bool kHeld>
struct Team {
  __device__ explicit Team(const Arguments& arguments)
      : arguments(arguments), start{arguments, {}} {
    const Unsigned thread = 1ULL * blockIdx.x * kBlockThreads + threadIdx.x;
    const Unsigned team = thread >> arguments.team_bits;
    const Unsigned rows = arguments.rows.count;
    size = 1 << arguments.team_bits;
    lane = threadIdx.x & (size - 1);
    if constexpr (kHeld) {
      share = team >= rows;
      row = team < rows ? team : 0;
    } else {
      share = rows == 1 ? team : team < rows ? 0 : team / rows;
      row = team - share * rows;
    }
    // A team past the end still takes part in its block's barriers.
    active = share < arguments.shares;
    first = share * size + lane;
    step = arguments.shares * size;
    end = active ? arguments.columns.count / kWidth : 0;
    arguments.rows.template Advance<1>(row, start.offsets);
  }

  __device__ bool IsSplit() const { return !kHeld && arguments.splits > 1; }
  __device__ bool Sweeps(int phase) const { return !IsSplit() || arguments.phase == phase; }
  // Whether this launch ends with the phase.
  __device__ bool Stops(int phase) const { return IsSplit() && arguments.phase == phase; }
  __device__ bool WritesRow() const { return share == 0 && lane == 0; }

  __device__ Cursor At(Signed position) const {
    Cursor cursor = start;
    arguments.columns.template Advance<kWidth>(position, cursor.offsets);
    return cursor;
  }

  __device__ bool Has(int number) const { return lane + number * size < static_cast<int>(end); }
  // A step that the lane does not have gives the row's first, so that loads need no branch.
  __device__ HeldCursor AtStep(int number) const {
    return {start, Has(number) ? static_cast<unsigned>(lane + number * size) : 0};
  }

  // Turns the lanes' totals of a phase into the row's, in every lane.
  template <typename Reduction, typename T>
  __device__ T Finish(T total, int reduction, int phase) const {
    Unsigned* const partials =
        arguments.partials + reduction * arguments.splits * arguments.rows.count + row;
    const auto partial = [&](Signed split) -> T& {
      return *reinterpret_cast<T*>(partials + split * arguments.rows.count);
    };
    if (!Sweeps(phase)) {
      for (Signed split = lane; split < arguments.splits; split += size) {
        total = Reduction::Combine(total, partial(split));
      }
    }
    const auto among = [&](int lanes) {
#pragma unroll
      for (int distance = 1; distance < 32; distance *= 2) {
        if (distance >= lanes) break;
        total = Reduction::Combine(total, __shfl_xor_sync(~0U, total, distance));
      }
    };
    among(size);
    if (size > 32) {
      __shared__ T warps[kBlockThreads / 32];
      __syncthreads();
      if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = total;
      __syncthreads();
      total = warps[(threadIdx.x - lane) / 32 + (lane & (size / 32 - 1))];
      among(size / 32);
    }
    if (Stops(phase) && active && lane == 0) partial(share) = total;
    return total;
  }

  const Arguments& arguments;
  Cursor start;
  int size;
  int lane;
  Signed share;
  Signed row;
  bool active;
  // This lane's positions, in units of kWidth columns.
  Signed first;
  Signed step;
  Signed end;
};
