// A collective among the `RANKS` ranks of one host, in one kernel launch on each.
//
// Every collective is an exchange in which a rank has a block, perhaps empty, for each rank. If the
// source is compiled with an `OPERATOR`, a rank folds the blocks that it gets in rank order, and
// otherwise it copies each to its place. A one-shot allreduce gives all ranks the whole vector. A
// two-shot allreduce gives each a slice, and the ranks then share their folds.
//
// There is a kernel for each of three ways in which the blocks can travel: `packets`, `staged` and
// `direct`. All start with a meeting, so ranks that disagree on the way find that out too.
#include "meeting.cuh"

// A fold has as many `INPUTS` as there are ranks.
#ifdef OPERATOR
#include "operators.cuh"
constexpr bool FOLDS = true;
#else
constexpr bool FOLDS = false;
#endif

constexpr u32 THREADS = 512;
// The groups of threads in a block of `packets`.
constexpr u32 GROUPS = RANKS * LANE_PACKETS < THREADS ? RANKS : THREADS / LANE_PACKETS;

// The blocks of a call, as the threads of a block share them.
struct Plan {
    Range send[RANKS], recv[RANKS];
    Header headers[RANKS];
    // The vectors of the next fold, and the places for its result.
    const u8 *inputs[RANKS];
    u8 *outputs[RANKS];
};

__shared__ Plan plan;

// Folds the plan's first `inputs` into its first `outputs`, any of which may be an input.
void fold(u32 inputs, u32 outputs, u64 len, Share share) {
#ifdef OPERATOR
    constexpr u32 BATCH = RANKS <= 4 ? 2 : 1;
    u64 addresses = 0;
    for (u32 rank = 0; rank < RANKS; rank++)
        addresses |= u64(plan.inputs[rank]) | (rank < outputs ? u64(plan.outputs[rank]) : 0);
    u64 whole = addresses % PACK == 0 && inputs == RANKS ? len - len % PACK : 0;
#pragma unroll 1
    for (u64 at = share.start + threadIdx.x * PACK; at < whole; at += BATCH * share.stride) {
        // All loads are under way before the first is needed.
        uint4 packs[BATCH][RANKS];
#pragma unroll
        for (u32 it = 0; it < BATCH; it++)
#pragma unroll
            for (u32 rank = 0; rank < RANKS; rank++)
                if (it == 0 || at + it * share.stride < whole)
                    packs[it][rank] = *(const uint4 *)(plan.inputs[rank] + at + it * share.stride);
#pragma unroll
        for (u32 it = 0; it < BATCH; it++)
            if (it == 0 || at + it * share.stride < whole) {
                uint4 folded = fold_packs(packs[it]);
#pragma unroll
                for (u32 rank = 0; rank < RANKS; rank++)
                    if (rank < outputs)
                        *(uint4 *)(plan.outputs[rank] + at + it * share.stride) = folded;
            }
    }
#pragma unroll 1
    for (u64 at = whole + (share.start / PACK + threadIdx.x) * sizeof(Stored); at < len;
         at += share.stride / PACK * sizeof(Stored)) {
        Stored folded = fold_element(plan.inputs, inputs, at);
        for (u32 rank = 0; rank < outputs; rank++)
            *(Stored *)(plan.outputs[rank] + at) = folded;
    }
#endif
}

// Where block `threadIdx.x` lies in `buffer`, if the blocks follow each other. Returns false if
// they do not all fit.
template <typename Length>
bool lay_out(const Call &call, Range buffer, Range &block, Failure overrun, Length length) {
    u64 total = 0;
    for (u32 rank = 0; rank < RANKS; total += length(rank++))
        if (rank == threadIdx.x)
            block = {buffer.at + total, length(rank)};
    if (total > buffer.len)
        fail(call, overrun, call.rank, total / call.row_len, buffer.len / call.row_len);
    return total <= buffer.len;
}

// Thread p enters the blocks for rank p in the plan. Returns false if the counts are bad.
bool plan_blocks(const Call &call) {
    u32 peer = threadIdx.x;
    plan.send[peer] = call.ranks[peer].send, plan.recv[peer] = call.ranks[peer].recv;
    return FOLDS || !call.send_counts ||
           lay_out(call, call.ranks[0].send, plan.send[peer], SEND_OVERRUN,
                   [&](u32 rank) { return call.send_counts[rank] * call.row_len; });
}

// Compares the lengths in the plan's headers with this rank's, or takes the receive counts from
// them. All threads call this, and it returns false in all if a length is wrong.
bool accept_lengths(const Call &call) {
    if (FOLDS)
        return true;
    u32 peer = threadIdx.x;
    bool is_good = true;
    if (peer < RANKS && call.recv_counts) {
        is_good = lay_out(call, call.ranks[0].recv, plan.recv[peer], RECV_OVERRUN,
                          [&](u32 rank) { return plan.headers[rank].len; });
        if (blockIdx.x == 0)
            call.recv_counts[peer] = plan.headers[peer].len / call.row_len;
    } else if (peer < RANKS) {
        const Header &header = plan.headers[peer];
        is_good = header.len == plan.recv[peer].len && header.target == plan.send[peer].len;
        if (header.len != plan.recv[peer].len)
            fail(call, WRONG_LENGTH, peer, header.len, plan.recv[peer].len);
        else if (!is_good)
            fail(call, DISAGREED, peer);
    }
    return __syncthreads_and(is_good);
}

// For short blocks, whose lengths all ranks know. A thread pushes one pack to a peer, in words that
// are half data and half flag, and polls for that peer's pack. So the call takes one trip and needs
// no fence. The receiver clears the flags, which therefore cannot outlast a counter's wrap.
//
// Most of the time goes into running each instruction for the first time, so the peers are divided
// among groups of threads. The first group has this rank's own pack, and so has time for the
// meeting.
extern "C" __global__ void __launch_bounds__(GROUPS *LANE_PACKETS, 2)
    packets(__grid_constant__ const Call call) {
    constexpr u64 ARRIVED = u64(1) << 32;
    __shared__ uint4 packs[RANKS][LANE_PACKETS];
    if (is_withdrawn(call))
        return;
    Lane lane(call);
    lane.meetings++;
    u32 rank = call.rank, group = threadIdx.x / LANE_PACKETS, index = threadIdx.x % LANE_PACKETS;
    u64 at = (blockIdx.x * LANE_PACKETS + index) * PACK;
    auto expects = [&](u32 peer) { return at < (FOLDS ? call.folded : call.ranks[peer].recv).len; };
    auto for_groups_peers = [&](auto work) {
#pragma unroll 1
        for (u32 turn = 0; turn < RANKS; turn += GROUPS)
            if (turn + group < RANKS)
                work((rank + turn + group) % RANKS);
    };
    bool is_good = !lane.has_failed;
    for_groups_peers([&](u32 peer) {
        if (at >= call.ranks[peer].send.len)
            return;
        uint4 pack = load_pack(call.ranks[peer].send, at);
        Packets &into = call.ranks[peer].workspace->packets[blockIdx.x][lane.side()][rank];
        if (peer == rank) {
            packs[rank][index] = pack;
        } else if (is_good) {
            store_pair(&into.halves[0][index], ARRIVED | pack.x, ARRIVED | pack.y);
            store_pair(&into.halves[1][index], ARRIVED | pack.z, ARRIVED | pack.w);
        }
    });
    if (Header header = {call.fingerprint}; is_good && threadIdx.x < RANKS) {
        lane.post(header);
        is_good = lane.receive<false>(header);
    }
    for_groups_peers([&](u32 peer) {
        auto &halves = lane.own.packets[blockIdx.x][lane.side()][peer].halves;
        for (Wait wait; is_good && peer != rank && expects(peer);) {
            ulonglong2 low = load_pair(&halves[0][index]), high = load_pair(&halves[1][index]);
            if (ARRIVED & low.x & low.y & high.x & high.y) {
                packs[peer][index] = {u32(low.x), u32(low.y), u32(high.x), u32(high.y)};
                store_pair(&halves[0][index], 0, 0);
                store_pair(&halves[1][index], 0, 0);
                break;
            }
            is_good = !wait.gives_up(call, NOBODY);
        }
    });
    is_good = __syncthreads_and(is_good);
#ifdef OPERATOR
    if (is_good && group == 0 && expects(0)) {
        uint4 column[RANKS];
#pragma unroll
        for (u32 peer = 0; peer < RANKS; peer++)
            column[peer] = packs[peer][index];
        store_pack(call.folded, at, fold_packs(column));
    }
#else
    for_groups_peers([&](u32 peer) {
        if (is_good && expects(peer))
            store_pack(call.ranks[peer].recv, at, packs[peer][index]);
    });
#endif
    lane.finish();
}

// A lane's part in a call of `staged`.
struct Staged : Lane {
    using Lane::Lane;

    // What this lane moves of a block in one round. The lanes share a short block evenly.
    Range piece(Range block, u64 round) const {
        u64 even = (block.len + gridDim.x * PACK - 1) / (gridDim.x * PACK) * PACK;
        u64 len = min(even, call.slot_len),
            start = min((round * gridDim.x + blockIdx.x) * len, block.len);
        return {block.at + start, min(len, block.len - start)};
    }

    // A rank has no slot for itself.
    u8 *slot(u32 from, u32 to) const {
        u64 index = (blockIdx.x * 2 + side()) * (RANKS - 1) + from - (from > to);
        return (u8 *)call.ranks[to].workspace + SLOTS_AT + index * call.slot_len;
    }

    void push(u64 round) const {
        // Each rank starts with another peer, which spreads the load over the links.
        for (u32 turn = 1; turn < RANKS; turn++) {
            u32 peer = (call.rank + turn) % RANKS;
            Range part = piece(plan.send[peer], round);
            copy(slot(call.rank, peer), part.at, part.len, Share::of_block());
        }
    }

    // Copies from the slots, and this rank's own block too unless that is a shared fold.
    void unload(u64 round) const {
        for (u32 peer = 0; peer < RANKS; peer++) {
            Range part = piece(plan.recv[peer], round);
            if (peer != call.rank)
                copy(part.at, slot(peer, call.rank), part.len, Share::of_block());
            else if (!FOLDS)
                copy(part.at, piece(plan.send[peer], round).at, part.len, Share::of_block());
        }
    }

    // A fold that is shared also goes into the peers' slots for the next meeting.
    void fold_slots(u64 round) const {
        Range part = piece(call.folded, round);
        if (u32 peer = threadIdx.x; peer < RANKS) {
            Staged next = *this;
            next.meetings++;
            bool is_own = peer == call.rank;
            plan.inputs[peer] = is_own ? piece(plan.send[peer], round).at : slot(peer, call.rank);
            plan.outputs[(peer + RANKS - call.rank) % RANKS] =
                is_own ? part.at : next.slot(call.rank, peer);
        }
        __syncthreads();
        fold(call.inputs, call.shares_fold ? RANKS : 1, part.len, Share::of_block());
    }

    // All threads call these two.
    void post_all(bool pauses) {
        meetings++;
        __syncthreads();
        if (u32 peer = threadIdx.x; peer < RANKS) {
            u64 longest = 0;
            for (u32 rank = 0; rank < RANKS; rank++)
                longest = max(longest, plan.send[rank].len);
            release();
            post({call.fingerprint, plan.send[peer].len, longest, plan.recv[peer].len});
        }
        if (call.waits_in_stream && blockIdx.x == 0 && threadIdx.x == 0)
            come_to_gate(pauses);
    }

    bool receive_all() const {
        bool is_good = threadIdx.x >= RANKS || receive(plan.headers[threadIdx.x]);
        return __syncthreads_and(is_good) && accept_lengths(call);
    }

    // The number of the call's meetings, from the headers of any of them.
    u64 meetings_in_call() const {
        u64 longest = 1, in_round = gridDim.x * call.slot_len;
        for (u32 rank = 0; rank < RANKS; rank++)
            longest = max(longest, plan.headers[rank].source);
        return (longest + in_round - 1) / in_round << call.shares_fold;
    }
};

// For any blocks. In each round a rank pushes a piece of each into a slot of the receiver's
// workspace, and after a meeting it folds or copies what it got. A shared fold takes a second
// meeting. A *step* is the work between two meetings, and a call can be cut into several launches
// between its steps.
extern "C" __global__ void __launch_bounds__(THREADS, 2) staged(__grid_constant__ const Call call) {
    if (is_withdrawn(call))
        return;
    Staged lane(call);
    bool is_over = lane.has_failed || call.first_step > 0 && lane.state.steps <= call.first_step;
    bool is_good = __syncthreads_and(!is_over && (threadIdx.x >= RANKS || plan_blocks(call)));
    u64 steps = ~u64(0);
    for (u64 step = call.first_step; is_good && step <= call.last_step; step++) {
        bool is_sharing = call.shares_fold && step % 2 == 1;
        if (step > 0) {
            if (!lane.receive_all())
                break;
            steps = lane.meetings_in_call() + 1;
            u64 round = step - 1 >> call.shares_fold;
            FOLDS && (is_sharing || !call.shares_fold) ? lane.fold_slots(round)
                                                       : lane.unload(round);
        }
        if (step + 1 == steps)
            break;
        if (!is_sharing) {
            Staged next = lane;
            next.meetings++;
            next.push(step >> call.shares_fold);
        }
        lane.post_all(step == call.last_step);
    }
    if (is_good && threadIdx.x == 0)
        lane.state.steps = steps;
    lane.finish();
}

// Counts this rank into its lane's call of `direct`, and waits for the others. Returns false if a
// rank gave up before all had come. All ranks get the same answer, as one atomic word decides it:
// the word counts in twos, and a rank that gives up makes it odd.
bool enter(const Lane &lane) {
    u64 *entries = &lane.call.ranks[0].workspace->lanes[blockIdx.x].entries;
    u64 word = atomicAdd_system(entries, 2) + 2,
        full = (word + 2 * RANKS - 1) / (2 * RANKS) * (2 * RANKS);
    for (Wait wait; word % 2 == 0 && word < full; word = load_relaxed(entries))
        if (wait.gives_up(lane.call, NOBODY))
            atomicCAS_system(entries, word, word + 1);
    if (word % 2 == 1)
        fail(lane.call, ABORTED, lane.call.rank);
    return word % 2 == 0;
}

// For ranks in one CUDA context, which can read and write each other's buffers where they lie. The
// first meeting exchanges the addresses, and the second shows that nobody uses them any more. A
// rank must not leave between the two, even on an abort, as its buffers might then be freed. It
// need not either: once all blocks of a lane have entered, they are running and wait for nothing
// else.
extern "C" __global__ void __launch_bounds__(THREADS, 2) direct(__grid_constant__ const Call call) {
    if (is_withdrawn(call))
        return;
    Lane lane(call);
    u32 peer = threadIdx.x;
    bool is_good = true, has_entered = false;
    if (__syncthreads_or(lane.has_failed))
        return lane.finish();
    lane.meetings++;
    if (peer < RANKS) {
        is_good = plan_blocks(call);
        Range send = plan.send[peer], recv = plan.recv[peer];
        // Nothing needs releasing: the buffers were written by earlier kernels on this GPU.
        lane.post({is_good ? call.fingerprint : ~call.fingerprint, send.len, u64(send.at),
                   FOLDS ? u64(recv.at) : recv.len});
        Header &header = plan.headers[peer];
        is_good &= lane.receive(header);
        plan.inputs[peer] = (const u8 *)header.source;
        plan.outputs[peer] = call.shares_fold ? (u8 *)header.target : call.folded.at;
    } else if (peer == THREADS - 1) {
        has_entered = enter(lane);
    }
    if (!__syncthreads_or(has_entered))
        return lane.finish();
    is_good = __syncthreads_and(is_good) && accept_lengths(call);
    if (is_good && FOLDS)
        fold(RANKS, call.shares_fold ? RANKS : 1, call.folded.len, Share::of_grid());
    for (u32 turn = 0; is_good && !FOLDS && turn < RANKS; turn++) {
        u32 from = (call.rank + turn) % RANKS;
        copy(plan.recv[from].at, plan.inputs[from], plan.recv[from].len, Share::of_grid());
    }
    lane.meetings++;
    __syncthreads();
    if (peer < RANKS) {
        Header header = {is_good ? call.fingerprint : ~call.fingerprint};
        release_on_gpu();
        lane.post(header);
        lane.receive(header, false);
    }
    lane.finish();
}
