// The MPI side of benches/transpose.rs: transposes of complex doubles between pencils, in two ways.
// With -DFFTW it times FFTW's 3-D transform of each shape instead.
// usage: transpose NX,NY,NZ,P,Q,FROM,INTO...      prints: case way microseconds
#include <complex.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#ifdef FFTW
#include <fftw3-mpi.h>
#endif

enum { BATCHES = 5, TILE = 16, PAGE = 4096 };
static const double SECONDS_A_BATCH = 0.02;

typedef double complex Value;

static int rank, size;

static int ascending(const void *left, const void *right) {
    double difference = *(const double *)left - *(const double *)right;
    return (difference > 0) - (difference < 0);
}

// Prints the median of the slowest rank's time for a step. It takes them in pairs, 0 and then 1.
static void measure(const char *name, const char *way, void (*step)(void *, int), void *state) {
    double times[2 + BATCHES];
    int trips = 1;
    for (int batch = 0; batch < 2 + BATCHES; batch++) {
        MPI_Barrier(MPI_COMM_WORLD);
        double seconds = -MPI_Wtime();
        for (int index = 0; index < 2 * trips; index++)
            step(state, index % 2);
        seconds += MPI_Wtime();
        MPI_Allreduce(MPI_IN_PLACE, &seconds, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
        times[batch] = seconds / (2 * trips);
        trips += batch == 1 ? SECONDS_A_BATCH / seconds : 0;
    }
    qsort(times + 2, BATCHES, sizeof *times, ascending);
    if (rank == 0)
        printf("%s %s %.1f\n", name, way, times[2 + BATCHES / 2] * 1e6), fflush(stdout);
}

static Value *allocate(size_t count) {
    size_t bytes = (count * sizeof(Value) / PAGE + 1) * PAGE;
    return memset(aligned_alloc(PAGE, bytes), 0, bytes);
}

#ifdef FFTW

static void transform(void *plan, int unused) { (void)unused, fftw_execute(plan); }

static void run(const char *name, const int shape[3], const int grid[2], const int axes[2]) {
    (void)grid, (void)axes;
    fftw_mpi_init();
    ptrdiff_t planes, first;
    ptrdiff_t len =
        fftw_mpi_local_size_3d(shape[2], shape[1], shape[0], MPI_COMM_WORLD, &planes, &first);
    Value *input = allocate(len), *output = allocate(len);
    fftw_plan plan = fftw_mpi_plan_dft_3d(shape[2], shape[1], shape[0], input, output,
                                          MPI_COMM_WORLD, FFTW_FORWARD, FFTW_MEASURE);
    for (ptrdiff_t at = 0; at < len; at++)
        input[at] = at % 7;
    measure(name, "fftw", transform, plan);
    fftw_destroy_plan(plan);
    free(input), free(output);
}

#else

typedef struct {
    int start[3], len[3];
} Box;

// A box in memory, with the axis `fastest` first and the others in turn.
typedef struct {
    Box box;
    int fastest;
    Value *values;
} Array;

// One direction of a transpose, among the `peers` that it involves. Index 0 sends and 1 receives.
typedef struct {
    MPI_Comm team;
    int own, peers, *counts[2], *starts[2], *ones, *zeros;
    Array arrays[2];
    Box *blocks[2];
    MPI_Datatype *types[2];
    Value *packed[2];
} Plan;

static size_t volume(Box box) { return (size_t)box.len[0] * box.len[1] * box.len[2]; }

static Box pencil(const int shape[3], const int grid[2], int axis, int owner) {
    Box box;
    const int place[2] = {owner / grid[1], owner % grid[1]};
    for (int at = 0; at < 3; at++) {
        int cut = at - (at > axis), parts = at == axis ? 1 : grid[cut],
            part = at == axis ? 0 : place[cut];
        int longer = part - (parts - shape[at] % parts);
        box.start[at] = part * (shape[at] / parts) + (longer > 0 ? longer : 0);
        box.len[at] = shape[at] / parts + (longer >= 0);
    }
    return box;
}

static Box intersection(Box a, Box b) {
    for (int at = 0; at < 3; at++) {
        int end_a = a.start[at] + a.len[at], end_b = b.start[at] + b.len[at];
        int end = end_a < end_b ? end_a : end_b;
        a.start[at] = a.start[at] > b.start[at] ? a.start[at] : b.start[at];
        a.len[at] = end > a.start[at] ? end - a.start[at] : 0;
    }
    return a;
}

static size_t stride(Array array, int axis) {
    size_t step = 1;
    for (int at = array.fastest; at != axis; at = (at + 1) % 3)
        step *= array.box.len[at];
    return step;
}

static Value *locate(Array array, const int point[3]) {
    for (int at = 0; at < 3; at++)
        array.values += (point[at] - array.box.start[at]) * stride(array, at);
    return array.values;
}

// Copies by rows where the two orders are the same, and else in tiles.
static void copy(Box block, Array from, Array into) {
    const int down = into.fastest, across = from.fastest != down ? from.fastest : (down + 1) % 3;
    const int outer = 3 - down - across, rows = block.len[down], columns = block.len[across];
    const size_t row_step = stride(from, down), column_step = stride(into, across);
    for (int layer = 0; layer < block.len[outer]; layer++) {
        const Value *restrict source = locate(from, block.start) + layer * stride(from, outer);
        Value *restrict target = locate(into, block.start) + layer * stride(into, outer);
        if (from.fastest == down) {
            for (int column = 0; column < columns; column++)
                memcpy(target + column * column_step, source + column * stride(from, across),
                       rows * sizeof(Value));
            continue;
        }
        for (int left = 0; left < columns; left += TILE)
            for (int top = 0; top < rows; top += TILE)
                for (int column = left; column < left + TILE && column < columns; column++)
                    for (int row = top; row < top + TILE && row < rows; row++)
                        target[column * column_step + row] = source[row * row_step + column];
    }
}

// The block within `array`, with its axes in turn from `fastest`: a subarray, perhaps permuted.
static MPI_Datatype datatype(Box block, Array array, int fastest) {
    MPI_Datatype type = MPI_C_DOUBLE_COMPLEX;
    for (int turn = 0; turn < 3; turn++) {
        int axis = (fastest + turn) % 3;
        if (turn == 0 && axis == array.fastest)
            MPI_Type_contiguous(block.len[axis], type, &type);
        else
            MPI_Type_create_hvector(block.len[axis], 1, stride(array, axis) * sizeof(Value), type,
                                    &type);
    }
    MPI_Aint offset = (char *)locate(array, block.start) - (char *)array.values;
    MPI_Type_create_hindexed_block(1, 1, &offset, type, &type);
    MPI_Type_commit(&type);
    return type;
}

static Plan make_plan(const int shape[3], const int grid[2], Array from, Array into,
                      Value *packed[2]) {
    Plan plan = {.arrays = {from, into}, .packed = {packed[0], packed[1]}};
    const int sum = from.fastest + into.fastest;
    MPI_Comm_split(MPI_COMM_WORLD,
                   sum == 1   ? rank % grid[1]
                   : sum == 3 ? rank / grid[1]
                              : 0,
                   0, &plan.team);
    MPI_Comm_rank(plan.team, &plan.own);
    MPI_Comm_size(plan.team, &plan.peers);
    int ranks[size];
    MPI_Allgather(&rank, 1, MPI_INT, ranks, 1, MPI_INT, plan.team);
    plan.ones = calloc(size, sizeof(int)), plan.zeros = calloc(size, sizeof(int));
    for (int side = 0; side < 2; side++) {
        plan.counts[side] = calloc(size, sizeof(int)),
        plan.starts[side] = calloc(size, sizeof(int));
        plan.blocks[side] = calloc(size, sizeof(Box));
        plan.types[side] = calloc(size, sizeof(MPI_Datatype));
        for (int peer = 0, end = 0; peer < plan.peers; end += plan.counts[side][peer++]) {
            Box theirs = pencil(shape, grid, plan.arrays[1 - side].fastest, ranks[peer]);
            Box block = plan.blocks[side][peer] = intersection(plan.arrays[side].box, theirs);
            plan.counts[side][peer] = peer == plan.own ? 0 : volume(block);
            plan.starts[side][peer] = end, plan.ones[peer] = 1;
            plan.types[side][peer] = datatype(block, plan.arrays[side], into.fastest);
        }
    }
    return plan;
}

static void by_datatypes(void *plans, int direction) {
    Plan *p = (Plan *)plans + direction;
    MPI_Alltoallw(p->arrays[0].values, p->ones, p->zeros, p->types[0], p->arrays[1].values, p->ones,
                  p->zeros, p->types[1], p->team);
}

static Array parcel(const Plan *p, int side, int peer) {
    return (Array){p->blocks[side][peer], p->arrays[1].fastest,
                   p->packed[side] + p->starts[side][peer]};
}

// A rank's own block goes straight to its place.
static void by_packing(void *plans, int direction) {
    Plan *p = (Plan *)plans + direction;
    for (int peer = 0; peer < p->peers; peer++)
        copy(p->blocks[0][peer], p->arrays[0], peer == p->own ? p->arrays[1] : parcel(p, 0, peer));
    MPI_Alltoallv(p->packed[0], p->counts[0], p->starts[0], MPI_C_DOUBLE_COMPLEX, p->packed[1],
                  p->counts[1], p->starts[1], MPI_C_DOUBLE_COMPLEX, p->team);
    for (int peer = 0; peer < p->peers; peer++)
        if (peer != p->own)
            copy(p->blocks[1][peer], parcel(p, 1, peer), p->arrays[1]);
}

// What stands for the point at a position in memory.
static Value value_at(Array array, size_t position) {
    double number = 0;
    for (int at = 0; at < 3; at++)
        number =
            4096 * number + array.box.start[at] + position / stride(array, at) % array.box.len[at];
    return number;
}

static void run(const char *name, const int shape[3], const int grid[2], const int axes[2]) {
    enum { SAMPLED = 101 };
    Array arrays[2];
    size_t len = 0;
    for (int side = 0; side < 2; side++) {
        Box box = pencil(shape, grid, axes[side], rank);
        arrays[side] = (Array){box, axes[side], allocate(volume(box))};
        len = volume(box) > len ? volume(box) : len;
    }
    Value *packed[2] = {allocate(len), allocate(len)};
    Plan plans[2] = {make_plan(shape, grid, arrays[0], arrays[1], packed),
                     make_plan(shape, grid, arrays[1], arrays[0], packed)};
    for (size_t at = 0; at < volume(arrays[0].box); at += SAMPLED)
        arrays[0].values[at] = value_at(arrays[0], at);
    for (int way = 0; way < 2; way++) {
        memset(arrays[1].values, 0xff, volume(arrays[1].box) * sizeof(Value));
        measure(name, way ? "packing" : "datatypes", way ? by_packing : by_datatypes, plans);
        for (size_t at = 0; at < volume(arrays[1].box); at++)
            if (arrays[1].values[at] != 0 && arrays[1].values[at] != value_at(arrays[1], at))
                MPI_Abort(MPI_COMM_WORLD, 1);
    }
    for (int side = 0; side < 2; side++)
        free(arrays[side].values), free(packed[side]);
}

#endif

int main(int count, char **arguments) {
    MPI_Init(&count, &arguments);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    for (int index = 1; index < count; index++) {
        int n[7];
        if (sscanf(arguments[index], "%d,%d,%d,%d,%d,%d,%d", n, n + 1, n + 2, n + 3, n + 4, n + 5,
                   n + 6) != 7 ||
            n[3] * n[4] != size)
            MPI_Abort(MPI_COMM_WORLD, 2);
        run(arguments[index], n, n + 3, n + 5);
    }
    return MPI_Finalize();
}
