// How the kernels of a team's `RANKS` ranks wait for each other, and how they give up.
//
// Each rank has a *workspace* in device memory, which all its peers have mapped. A rank writes into
// its peers' workspaces and reads only its own, so it never reads a dead process's memory.
//
// Block b of a kernel deals only with block b of each other rank's kernel. Those blocks form a
// *lane*, which has a part of every workspace to itself. At a *meeting* each block of a lane posts
// a header to all the others, and waits for theirs. A header holds the call's fingerprint, so ranks
// that disagree find out before they use each other's data. A peer can be one meeting ahead and no
// more, so everything that peers write exists twice, and meetings alternate between the two. The
// count of a lane's meetings lives on the device, which lets a graph be replayed as it is.
//
// A block that waits also watches the host's abort word and the clock. If it gives up, it tells the
// host why, and marks the workspace as failed, upon which all of this rank's blocks and later
// kernels return. It posts nothing more, so no peer takes half a result for a whole one. It never
// traps.
//
// The host's side of `Call` and `Entry` is in src/gpu/kernels/layout.rs.
#pragma once
#include "copy.cuh"

constexpr u32 MAX_LANES = 128, PACKET_LANES = 64, LANE_PACKETS = 64;

// The low byte of each word is that of the meeting's number, so each word shows by itself whether
// it has arrived. The fields are the 56 bits above.
struct alignas(32) Header {
    u64 fingerprint;
    // The length of the sender's block for the receiver.
    u64 len;
    // `direct`: the address of that block. `staged`: the length of the sender's longest block.
    u64 source;
    // Without a fold: the length that the sender expects of the receiver. Otherwise, in `direct`:
    // the address at which it wants the receiver's result.
    u64 target;
};

// 16 bytes of data. The upper half of each word says that the lower half has arrived.
struct Packets {
    ulonglong2 halves[2][LANE_PACKETS];
};

struct alignas(128) LaneState {
    u64 meetings;
    // For a call in several launches: its number of steps, once that is known.
    u64 steps;
    // In rank 0's workspace: how often ranks have entered a call of `direct`.
    u64 entries;
};

struct Workspace {
    u64 has_failed, finished_blocks;
    // A copy of the latest verdict that a block has read from the board.
    u64 verdict;
    LaneState lanes[MAX_LANES];
    Header headers[MAX_LANES][2][RANKS];
    Packets packets[PACKET_LANES][2][RANKS];
};

// The slots of `staged` lie at this offset in the same memory.
static_assert(sizeof(Workspace) <= SLOTS_AT);

enum Failure : u64 { NONE, ABORTED, LATE, DISAGREED, WRONG_LENGTH, SEND_OVERRUN, RECV_OVERRUN };

// A rank's part of the board, which is host memory that all ranks share.
struct alignas(128) Entry {
    u64 is_aborted, is_gate_open, meetings;
    // The report of the rank's first failure.
    u64 failure, end_number, peer, details[2];
};

struct Call {
    Entry *board;
    u64 waits_in_stream;
    // The kernel's last act is to store `end_number` here, unless this is null.
    u64 *end;
    u64 end_number, fingerprint, rank;
    // How long a block waits for a peer.
    u64 limit_ns;
    // Unless this is null, the launch counts only if the hosts commit it: see `is_withdrawn`.
    const u64 *verdict;
    u64 committed;
    // Where the fold of the blocks for this rank goes. With `shares_fold`, all ranks get it.
    Range folded;
    u64 shares_fold;
    // `staged`: how many ranks' blocks are folded. Only a scan leaves some out.
    u64 inputs;
    // `staged`: the size of a slot, and which of the call's steps this launch runs.
    u64 slot_len, first_step, last_step;
    // If these are given, the first of `send` and of `recv` is the whole buffer, and the blocks
    // follow each other in it. The kernel reads the send counts, and writes the others.
    const u32 *send_counts;
    u32 *recv_counts;
    u64 row_len;
    struct {
        Workspace *workspace;
        Range send, recv;
    } ranks[RANKS];
};

u64 load_relaxed(const u64 *from) {
    u64 word;
    asm volatile("ld.relaxed.sys.global.u64 %0, [%1];" : "=l"(word) : "l"(from) : "memory");
    return word;
}

void store_relaxed(u64 *into, u64 word) {
    asm volatile("st.relaxed.sys.global.u64 [%0], %1;" ::"l"(into), "l"(word) : "memory");
}

// Each word of a pair is atomic by itself.
ulonglong2 load_pair(const void *from) {
    ulonglong2 pair;
    asm volatile("ld.relaxed.sys.global.v2.u64 {%0, %1}, [%2];"
                 : "=l"(pair.x), "=l"(pair.y)
                 : "l"(from)
                 : "memory");
    return pair;
}

ulonglong2 acquire_pair(const void *from) {
    ulonglong2 pair;
    asm volatile("ld.acquire.sys.global.v2.u64 {%0, %1}, [%2];"
                 : "=l"(pair.x), "=l"(pair.y)
                 : "l"(from)
                 : "memory");
    return pair;
}

void store_pair(void *into, u64 first, u64 second) {
    asm volatile("st.relaxed.sys.global.v2.u64 [%0], {%1, %2};" ::"l"(into), "l"(first), "l"(second)
                 : "memory");
}

// Orders the block's earlier accesses, up to its last barrier, before this thread's later stores,
// for every GPU that acquires one of those stores.
void release() { asm volatile("fence.acq_rel.sys;" ::: "memory"); }

// The same for this GPU alone, which takes far less time.
void release_on_gpu() { asm volatile("fence.acq_rel.gpu;" ::: "memory"); }

u64 nanoseconds() {
    u64 now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    return now;
}

// Only a rank's first failure is reported.
__noinline__ void fail(const Call &call, Failure failure, u64 peer, u64 first = 0, u64 second = 0) {
    if (atomicCAS(&call.ranks[call.rank].workspace->has_failed, 0, 1) != 0)
        return;
    Entry &report = call.board[call.rank];
    report.end_number = call.end_number, report.peer = peer;
    report.details[0] = first, report.details[1] = second;
    __threadfence_system();
    store_relaxed(&report.failure, failure);
    __threadfence_system();
}

// Stands for the peer in a wait that leaves it to another thread to find out who is late.
constexpr u32 NOBODY = RANKS;

// Returns whether this rank has failed. `since` is when the wait began, or zero.
bool check_failure(const Call &call, u32 peer, u64 &since) {
    if (since == 0)
        since = nanoseconds();
    if (load_relaxed(&call.board[call.rank].is_aborted))
        fail(call, ABORTED, call.rank);
    else if (peer != NOBODY && nanoseconds() - since > call.limit_ns)
        fail(call, LATE, peer);
    return load_relaxed(&call.ranks[call.rank].workspace->has_failed);
}

// One thread's wait.
struct Wait {
    u32 spins = 0;
    u64 since = 0;

    // The host's words lie across the bus, so they are read only every few hundred microseconds.
    bool gives_up(const Call &call, u32 peer) {
        return ++spins % 1024 == 0 && check_failure(call, peer, since);
    }
};

// Where ranks are threads of one process, a kernel does nothing until their hosts have either
// committed the launch or withdrawn it, as src/gpu/kernels/launcher.rs explains. The verdict then
// is `committed`, or one more. A higher one is of a later call, and implies a commit. All threads
// call this first.
bool is_withdrawn(const Call &call) {
    if (!call.verdict)
        return false;
    u64 verdict = 0, *copy = &call.ranks[call.rank].workspace->verdict;
    for (u32 spins = 1; threadIdx.x == 0 && verdict < call.committed; spins++) {
        verdict = load_relaxed(copy);
        // The board lies across the bus, so other blocks read it only in case the first cannot
        // start.
        if (verdict < call.committed && (blockIdx.x == 0 || spins % 256 == 0))
            atomicMax_system(copy, verdict = load_relaxed(call.verdict));
        // A debugger can make every rank's launch wait for its kernel, and then no verdict comes.
        if (spins % 1024 == 0 && load_relaxed(&call.board[call.rank].is_aborted)) {
            // A host that withdrew before the abort launches again, so that verdict has to hold.
            __threadfence_system();
            if ((verdict = load_relaxed(call.verdict)) < call.committed)
                fail(call, ABORTED, call.rank);
            break;
        }
    }
    return __syncthreads_or(verdict == call.committed + 1);
}

// One block's view of its lane. In `post` and `receive`, thread p deals with rank p.
struct Lane {
    const Call &call;
    Workspace &own;
    LaneState &state;
    u64 meetings;
    bool has_failed;

    Lane(const Call &call)
        : call(call), own(*call.ranks[call.rank].workspace), state(own.lanes[blockIdx.x]),
          meetings(load_relaxed(&state.meetings)), has_failed(load_relaxed(&own.has_failed)) {}

    // Which copy of the headers, packets and slots belongs to the current meeting.
    u32 side() const { return meetings % 2; }

    void post(Header header) const {
        auto word = [&](u64 field) { return field << 8 | u8(meetings); };
        Header &into = call.ranks[threadIdx.x].workspace->headers[blockIdx.x][side()][call.rank];
        store_pair(&into.fingerprint, word(header.fingerprint), word(header.len));
        store_pair(&into.source, word(header.source), word(header.target));
    }

    // Returns false if the header did not come, or is of another call. With `ACQUIRES`, the block
    // sees what the sender has released, from its next barrier on.
    template <bool ACQUIRES = true>
    bool receive(Header &header, bool may_give_up = true) const {
        const Header &from = own.headers[blockIdx.x][side()][threadIdx.x];
        for (Wait wait;;) {
            ulonglong2 low = load_pair(&from.fingerprint);
            ulonglong2 high = ACQUIRES ? acquire_pair(&from.source) : load_pair(&from.source);
            header = {low.x >> 8, low.y >> 8, high.x >> 8, high.y >> 8};
            if (!u8(low.x ^ meetings | low.y ^ meetings | high.x ^ meetings | high.y ^ meetings))
                break;
            if (may_give_up && wait.gives_up(call, threadIdx.x))
                return false;
        }
        if (header.fingerprint << 8 == call.fingerprint << 8)
            return true;
        fail(call, DISAGREED, threadIdx.x);
        return false;
    }

    // Where ranks wait in their streams, a kernel *pauses* by returning after it has posted, and
    // the stream waits for this rank's gate to open before it launches the next part. The last rank
    // to come to a meeting opens all gates, and so does an abort. A gate only saves spinning: the
    // next launch waits for the headers all the same. One thread calls this at each meeting.
    void come_to_gate(bool pauses) const {
        if (pauses)
            store_relaxed(&call.board[call.rank].is_gate_open, 0);
        __threadfence_system();
        store_relaxed(&call.board[call.rank].meetings, meetings);
        __threadfence_system();
        bool is_last = true;
        for (u32 rank = 0; rank < RANKS; rank++)
            is_last &= load_relaxed(&call.board[rank].meetings) >= meetings;
        bool is_aborted = load_relaxed(&call.board[call.rank].is_aborted);
        __threadfence_system();
        for (u32 rank = 0; rank < RANKS; rank++)
            if (is_last || is_aborted && rank == call.rank)
                store_relaxed(&call.board[rank].is_gate_open, 1);
    }

    // The last block to get here tells the host that the kernel has finished with the buffers.
    void finish() const {
        __syncthreads();
        if (threadIdx.x != 0)
            return;
        state.meetings = meetings;
        if (!call.end)
            return;
        if (gridDim.x > 1) {
            release_on_gpu();
            if (atomicInc((u32 *)&own.finished_blocks, gridDim.x - 1) != gridDim.x - 1)
                return;
        }
        // The results are read on this GPU, and `fail` has made its report visible to the host.
        release_on_gpu();
        store_relaxed(call.end, call.end_number);
    }
};
