/* Computes the energy and forces of a molecule with a force field that equifuse exported as "model".

   It reads an XYZ file from standard input. All pairs of atoms are candidates, which suits a few hundred atoms.
   For more, or for a periodic cell, take the pairs and their shifts from a neighbour list such as vesin's. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "model.h"

static void stop(const char *message, const char *detail) {
    fprintf(stderr, "forces: %s%s\n", message, detail);
    exit(1);
}

static void *room_for(size_t count, size_t size) {
    void *memory = calloc(count + 1, size);
    if (!memory) stop("out of memory", "");
    return memory;
}

static int32_t atomic_number(const equifuse_field *field, const char *symbol) {
    for (int64_t k = 0; k < field->n_elements; k++)
        if (strcmp(field->symbols[k], symbol) == 0) return (int32_t)field->atomic_numbers[k];
    stop("the model lacks the element ", symbol);
    return 0;
}

/* The next line, or the start of a long one. */
static const char *read_line(void) {
    static char line[4096];
    size_t length = 0;
    for (int c = getchar(); c != '\n' && c != EOF; c = getchar())
        if (length < sizeof line - 1) line[length++] = (char)c;
    line[length] = 0;
    return line;
}

/* Extended XYZ, as ASE writes it, has the cell in its comment. */
static int is_periodic(const char *comment) { return strstr(comment, "Lattice=") && !strstr(comment, "pbc=\"F F F\""); }

int main(void) {
    const equifuse_field *field = &model_field;

    int count;
    if (scanf("%d", &count) != 1 || count < 0) stop("the first line must count the atoms", "");
    read_line(); /* The rest of the first line. */
    if (is_periodic(read_line())) stop("this structure is periodic, and the program is for molecules", "");
    int32_t *numbers = room_for(count, sizeof *numbers);
    double *positions = room_for(count, 3 * sizeof *positions), *forces = room_for(count, 3 * sizeof *forces);
    for (int i = 0; i < count; i++) {
        char symbol[4];
        double *x = positions + 3 * i;
        if (scanf("%3s %lf %lf %lf%*[^\n]", symbol, x, x + 1, x + 2) != 4) stop("an atom's line is incomplete", "");
        numbers[i] = atomic_number(field, symbol);
    }

    int64_t *pairs = room_for((size_t)count * count, 2 * sizeof *pairs), n_pairs = 0;
    for (int i = 0; i < count; i++)
        for (int j = 0; j < count; j++)
            if (i != j) pairs[2 * n_pairs] = i, pairs[2 * n_pairs++ + 1] = j;

    equifuse_workspace workspace = {{0}}; /* In dynamics, keep this from step to step. */
    equifuse_step step = {
        .n_own = count,
        .atomic_numbers = numbers,
        .positions = positions,
        .n_pairs = n_pairs,
        .pairs = pairs,
        .forces = forces,
    };
    int status = field->compute(&step, &workspace);
    if (status != EQUIFUSE_FIELD_OK) stop(field->messages[status], "");

    printf("%.10f\n", step.energy);
    for (int i = 0; i < count; i++) printf("%.8f %.8f %.8f\n", forces[3 * i], forces[3 * i + 1], forces[3 * i + 2]);

    field->release(&workspace);
    free(numbers), free(positions), free(forces), free(pairs);
    return 0;
}
