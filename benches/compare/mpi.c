// The MPI side of the comparison: collectives timed as `unisono bench` times them.
// usage: mpi COLLECTIVE,... BYTES,... f32|i32 even|skewed      prints: collective bytes
// microseconds
#include <mpi.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { BATCHES = 7, FEW_BATCHES = 3, FLOATS_A_LINE = 16, PAGE = 4096 };
static const double SECONDS_A_BATCH = 0.02, SLOW = 0.03, BARRIERS_A_BATCH = 8;

// How long a buffer is: absent, the whole vector, this rank's block, all ranks' blocks, or this
// rank's from each.
typedef enum { NONE, VECTOR, BLOCK, BLOCKS, OWN_BLOCKS } Length;

typedef struct {
    float *send, *recv;
    int vector, block, *counts, *starts, *incoming, *places, total, root;
} Arguments;

typedef struct {
    const char *name;
    Length send, recv; // A collective without a send buffer works in place.
    void (*call)(const Arguments *);
} Collective;

static int rank, size;
static bool is_skewed;
static MPI_Datatype F;

#define WORLD MPI_COMM_WORLD
#define CALL(name, ...)                                                                            \
    static void name(const Arguments *a) { (void)a, __VA_ARGS__; }

CALL(allreduce, MPI_Allreduce(MPI_IN_PLACE, a->recv, a->vector, F, MPI_SUM, WORLD))
CALL(reduce, MPI_Reduce(rank == a->root ? MPI_IN_PLACE : a->recv, rank == a->root ? a->recv : NULL,
                        a->vector, F, MPI_SUM, a->root, WORLD))
CALL(reduce_scatter, MPI_Reduce_scatter_block(a->send, a->recv, a->block, F, MPI_SUM, WORLD))
CALL(reduce_scatterv, MPI_Reduce_scatter(a->send, a->recv, a->counts, F, MPI_SUM, WORLD))
CALL(scan, MPI_Scan(MPI_IN_PLACE, a->recv, a->vector, F, MPI_SUM, WORLD))
CALL(exclusive_scan, MPI_Exscan(MPI_IN_PLACE, a->recv, a->vector, F, MPI_SUM, WORLD))
CALL(broadcast, MPI_Bcast(a->recv, a->vector, F, a->root, WORLD))
CALL(allgather, MPI_Allgather(a->send, a->block, F, a->recv, a->block, F, WORLD))
CALL(allgatherv, MPI_Allgatherv(a->send, a->block, F, a->recv, a->counts, a->starts, F, WORLD))
CALL(alltoall, MPI_Alltoall(a->send, a->block, F, a->recv, a->block, F, WORLD))
CALL(alltoallv,
     MPI_Alltoallv(a->send, a->counts, a->starts, F, a->recv, a->incoming, a->places, F, WORLD))
CALL(gather, MPI_Gather(a->send, a->block, F, a->recv, a->block, F, a->root, WORLD))
CALL(gatherv, MPI_Gatherv(a->send, a->block, F, a->recv, a->counts, a->starts, F, a->root, WORLD))
CALL(scatter, MPI_Scatter(a->send, a->block, F, a->recv, a->block, F, a->root, WORLD))
CALL(scatterv, MPI_Scatterv(a->send, a->counts, a->starts, F, a->recv, a->block, F, a->root, WORLD))
CALL(sendrecv, MPI_Sendrecv(a->send, a->vector, F, (rank + 1) % size, 0, a->recv, a->vector, F,
                            (rank + size - 1) % size, 0, WORLD, MPI_STATUS_IGNORE))
CALL(barrier, MPI_Barrier(WORLD))

static void iallreduce(const Arguments *a) {
    MPI_Request request;
    MPI_Iallreduce(MPI_IN_PLACE, a->recv, a->vector, F, MPI_SUM, WORLD, &request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
}

static void pass(const Arguments *a, bool is_send) {
    if ((rank ^ 1) < size && is_send)
        MPI_Send(a->send, a->vector, F, rank ^ 1, 0, WORLD);
    else if ((rank ^ 1) < size)
        MPI_Recv(a->recv, a->vector, F, rank ^ 1, 0, WORLD, MPI_STATUS_IGNORE);
}

CALL(oneway, pass(a, rank % 2 == 0))
CALL(pingpong, pass(a, rank % 2 == 0), pass(a, rank % 2 == 1))

static void split(const Arguments *a) {
    MPI_Comm half;
    (void)a;
    MPI_Comm_split(WORLD, rank % 2, 0, &half);
    MPI_Comm_free(&half);
}

#define ROW(name, send, recv)                                                                      \
    { #name, send, recv, name }
static const Collective COLLECTIVES[] = {
    ROW(allreduce, NONE, VECTOR),
    ROW(iallreduce, NONE, VECTOR),
    ROW(reduce, NONE, VECTOR),
    ROW(reduce_scatter, BLOCKS, BLOCK),
    ROW(reduce_scatterv, BLOCKS, BLOCK),
    ROW(scan, NONE, VECTOR),
    ROW(exclusive_scan, NONE, VECTOR),
    ROW(broadcast, NONE, VECTOR),
    ROW(allgather, BLOCK, BLOCKS),
    ROW(allgatherv, BLOCK, BLOCKS),
    ROW(alltoall, BLOCKS, BLOCKS),
    ROW(alltoallv, BLOCKS, OWN_BLOCKS),
    ROW(gather, BLOCK, BLOCKS),
    ROW(gatherv, BLOCK, BLOCKS),
    ROW(scatter, BLOCKS, BLOCK),
    ROW(scatterv, BLOCKS, BLOCK),
    ROW(sendrecv, VECTOR, VECTOR),
    ROW(pingpong, VECTOR, VECTOR),
    ROW(oneway, VECTOR, VECTOR),
    ROW(barrier, NONE, NONE),
    ROW(split, NONE, NONE),
};

static size_t floats(Length length, const Arguments *a) {
    const size_t lengths[] = {0, a->vector, a->block, a->total, (size_t)a->block * size};
    return lengths[length];
}

static float *allocate(size_t count) {
    size_t bytes = (count * sizeof(float) / PAGE + 1) * PAGE;
    return memset(aligned_alloc(PAGE, bytes), 0, bytes);
}

// The slowest rank's seconds for each iteration.
static double batch(const Collective *c, Arguments a, int iterations, bool with_call) {
    volatile float *output = a.recv, *input = c->send == NONE ? a.recv : a.send;
    size_t read = floats(c->recv, &a), written = c->send == NONE ? read : floats(c->send, &a);
    MPI_Barrier(WORLD);
    double seconds = -MPI_Wtime();
    for (a.root = 0; iterations > 0; iterations--, a.root = a.root + 1 < size ? a.root + 1 : 0) {
        for (size_t at = 0; at < read; at += FLOATS_A_LINE)
            (void)output[at];
        for (size_t at = 0; at < written; at += FLOATS_A_LINE)
            input[at] = 1 + rank;
        if (with_call)
            c->call(&a);
    }
    seconds += MPI_Wtime();
    MPI_Allreduce(MPI_IN_PLACE, &seconds, 1, MPI_DOUBLE, MPI_MAX, WORLD);
    return seconds;
}

// The seconds that a batch lasts at least. Ranks may leave a barrier as far apart as it takes.
static double shortest_batch(void) {
    double seconds = -MPI_Wtime();
    MPI_Barrier(WORLD);
    MPI_Barrier(WORLD);
    seconds = (seconds + MPI_Wtime()) / 2 * BARRIERS_A_BATCH;
    MPI_Allreduce(MPI_IN_PLACE, &seconds, 1, MPI_DOUBLE, MPI_MIN, WORLD);
    return seconds > SECONDS_A_BATCH ? seconds : SECONDS_A_BATCH;
}

static int ascending(const void *left, const void *right) {
    double difference = *(const double *)left - *(const double *)right;
    return (difference > 0) - (difference < 0);
}

static void measure(const Collective *c, long bytes) {
    int counts[size], starts[size + 1], incoming[size], places[size],
        vector = bytes / sizeof(float);
    bool grows = is_skewed && c->name[strlen(c->name) - 1] == 'v';
    for (long peer = 0; peer <= size; peer++)
        starts[peer] = vector / size * peer * (grows ? peer : size) / size;
    Arguments a = {NULL,         NULL,   vector,   starts[rank + 1] - starts[rank],
                   counts,       starts, incoming, places,
                   starts[size], 0};
    for (int peer = 0; peer < size; peer++) {
        counts[peer] = starts[peer + 1] - starts[peer];
        incoming[peer] = a.block, places[peer] = peer * a.block;
    }
    a.send = allocate(floats(c->send, &a));
    a.recv = allocate(floats(c->recv, &a));

    batch(c, a, 1, true);
    double estimate = batch(c, a, 1, true), times[BATCHES];
    int batches = estimate > SLOW ? FEW_BATCHES : BATCHES;
    if (batches == BATCHES) {
        batch(c, a, 7, true);
        estimate = batch(c, a, 3, true) / 3;
    }
    int iterations = shortest_batch() / estimate + 1;
    for (int index = 0; index < batches; index++) {
        times[index] = batch(c, a, iterations, true);
        times[index] -= batch(c, a, iterations, false);
    }
    qsort(times, batches, sizeof *times, ascending);
    if (rank == 0)
        printf("%s %ld %.3f\n", c->name, bytes, times[batches / 2] / iterations * 1e6);
    free(a.send);
    free(a.recv);
}

int main(int count, char **arguments) {
    MPI_Init(&count, &arguments);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &size);
    if (count != 5)
        MPI_Abort(WORLD, 2);
    F = strcmp(arguments[3], "i32") == 0 ? MPI_INT32_T : MPI_FLOAT;
    is_skewed = strcmp(arguments[4], "skewed") == 0;
    // Until glibc has freed a long block, it maps new pages for each of MPI's scratch buffers. A
    // program that has run for a while is past that.
    void *volatile block = malloc(31 << 20);
    free(block);
    for (char *name = strtok(arguments[1], ","); name; name = strtok(NULL, ",")) {
        const Collective *c = COLLECTIVES, *end = c + sizeof COLLECTIVES / sizeof *c;
        while (c < end && strcmp(c->name, name) != 0)
            c++;
        if (c == end)
            continue; // MPI has no such collective.
        if (c->recv == NONE)
            measure(c, 0);
        for (char *next = arguments[2]; c->recv != NONE && *next; next += *next == ',')
            measure(c, strtol(next, &next, 10));
    }
    return MPI_Finalize();
}
