// Carries out the calls in RANK.script, and writes each receive buffer to
// RANK.results. main.rs writes the scripts.

#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_RANKS = 8 };

// A buffer, and its block for or from each rank. All numbers count elements.
typedef struct {
    char *data;
    int length, starts[MOST_RANKS], counts[MOST_RANKS];
} Buffer;

static int rank, size, width;

static void require(int condition, const char *what) {
    if (!condition) {
        fprintf(stderr, "rank %d failed at: %s\n", rank, what);
        MPI_Abort(MPI_COMM_WORLD, 1);
    }
}

static int is(const char *word, const char *name) { return strcmp(word, name) == 0; }

static MPI_Datatype type_named(const char *name) {
    return is(name, "int") ? MPI_INT : is(name, "double") ? MPI_DOUBLE : MPI_2INT;
}

static MPI_Op operator_named(const char *name) {
    const struct {
        const char *name;
        MPI_Op op;
    } all[] = {
        {"Sum", MPI_SUM},     {"Prod", MPI_PROD}, {"Min", MPI_MIN},       {"Max", MPI_MAX},
        {"BitAnd", MPI_BAND}, {"BitOr", MPI_BOR}, {"BitXor", MPI_BXOR},   {"And", MPI_LAND},
        {"Or", MPI_LOR},      {"Xor", MPI_LXOR},  {"MinLoc", MPI_MINLOC}, {"MaxLoc", MPI_MAXLOC},
    };
    for (size_t i = 0; i < sizeof all / sizeof *all; i++)
        if (is(name, all[i].name))
            return all[i].op;
    return MPI_OP_NULL;
}

static char *allocate(int length) {
    char *data = calloc(length + 1, width);
    require(data != NULL, "allocating");
    return data;
}

static Buffer read_layout(FILE *script) {
    Buffer buffer;
    int found = fscanf(script, "%d", &buffer.length);
    for (int peer = 0; peer < size; peer++)
        found += fscanf(script, "%d %d", &buffer.starts[peer], &buffer.counts[peer]);
    require(found == 1 + 2 * size, "reading a layout");
    buffer.data = allocate(buffer.length);
    return buffer;
}

static void read_data(FILE *script, Buffer buffer) {
    int found = fread(buffer.data, width, buffer.length, script);
    require(found == buffer.length, "reading a buffer");
}

// MPI's reduce-scatter takes no displacements, so the blocks are packed first.
static void reduce_scatter(Buffer send, Buffer recv, MPI_Datatype type, MPI_Op op) {
    char *packed = allocate(send.length), *end = packed;
    for (int peer = 0; peer < size; peer++) {
        memcpy(end, send.data + send.starts[peer] * width, send.counts[peer] * width);
        end += send.counts[peer] * width;
    }
    MPI_Reduce_scatter(packed, recv.data + recv.starts[rank] * width, send.counts, type, op,
                       MPI_COMM_WORLD);
    free(packed);
}

static void call(const char *form, Buffer send, Buffer recv, MPI_Datatype type, MPI_Op op,
                 int root) {
    MPI_Comm all = MPI_COMM_WORLD;
    void *from = send.data, *into = recv.data;
    int n = send.counts[rank];
    if (is(form, "Allreduce"))
        MPI_Allreduce(MPI_IN_PLACE, into, n, type, op, all);
    else if (is(form, "AllreduceInto"))
        MPI_Allreduce(from, into, n, type, op, all);
    else if (is(form, "Reduce") || is(form, "ReduceInto"))
        MPI_Reduce(from, into, n, type, op, root, all);
    else if (is(form, "ReduceScatter"))
        MPI_Reduce_scatter_block(from, into, n, type, op, all);
    else if (is(form, "ReduceScatterInPlace") || is(form, "ReduceScatterv"))
        reduce_scatter(send, recv, type, op);
    else if (is(form, "Scan"))
        MPI_Scan(MPI_IN_PLACE, into, n, type, op, all);
    else if (is(form, "ExclusiveScan"))
        MPI_Exscan(MPI_IN_PLACE, into, n, type, op, all);
    else if (is(form, "Broadcast"))
        MPI_Bcast(into, n, type, root, all);
    else if (is(form, "Allgather"))
        MPI_Allgather(from, n, type, into, n, type, all);
    else if (is(form, "AllgatherInPlace"))
        MPI_Allgather(MPI_IN_PLACE, n, type, into, n, type, all);
    else if (is(form, "Allgatherv"))
        MPI_Allgatherv(from, n, type, into, recv.counts, recv.starts, type, all);
    else if (is(form, "Alltoall"))
        MPI_Alltoall(from, n, type, into, n, type, all);
    else if (is(form, "AlltoallInPlace"))
        MPI_Alltoall(MPI_IN_PLACE, n, type, into, n, type, all);
    else if (is(form, "Alltoallv"))
        MPI_Alltoallv(from, send.counts, send.starts, type, into, recv.counts, recv.starts, type,
                      all);
    else if (is(form, "Gather"))
        MPI_Gather(from, n, type, into, n, type, root, all);
    else if (is(form, "Gatherv"))
        MPI_Gatherv(from, n, type, into, recv.counts, recv.starts, type, root, all);
    else if (is(form, "Scatter"))
        MPI_Scatter(from, n, type, into, n, type, root, all);
    else if (is(form, "Scatterv"))
        MPI_Scatterv(from, send.counts, send.starts, type, into, n, type, root, all);
    else
        require(0, form);
}

static FILE *open_own(const char *extension, const char *mode) {
    char name[32];
    snprintf(name, sizeof name, "%d.%s", rank, extension);
    FILE *file = fopen(name, mode);
    require(file != NULL, name);
    return file;
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    require(size <= MOST_RANKS, "counting the ranks");
    FILE *script = open_own("script", "rb"), *results = open_own("results", "wb");

    char form[32], type[32], op[32];
    int root;
    while (fscanf(script, "%31s %31s %31s %d", form, type, op, &root) == 4) {
        MPI_Type_size(type_named(type), &width);
        Buffer send = read_layout(script);
        Buffer recv = read_layout(script);
        require(fgetc(script) == '\n', "ending a line");
        read_data(script, send);
        read_data(script, recv);
        call(form, send, recv, type_named(type), operator_named(op), root);
        fwrite(recv.data, width, recv.length, results);
        free(send.data);
        free(recv.data);
    }
    require(fclose(results) == 0, "writing the results");
    return MPI_Finalize();
}
