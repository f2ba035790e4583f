/* The C interface of a force field that equifuse exported. It is the same for every model.

   A model exported as NAME defines `const equifuse_field NAME_field`. Any number of models link into one program.
   In a shared library of one model, dlsym also finds it as EQUIFUSE_FIELD_SYMBOL. */
#ifndef EQUIFUSE_FIELD_H
#define EQUIFUSE_FIELD_H

#include <stdint.h>

#define EQUIFUSE_FIELD_VERSION 1
#define EQUIFUSE_FIELD_SYMBOL "equifuse_exported_field"

/* In place of an atomic number: the atom has no energy and no neighbours, and is nobody's neighbour.
   A model that sums over the whole structure refuses it. */
#define EQUIFUSE_ABSENT (-1)

#ifdef __cplusplus
extern "C" {
#endif

/* What compute returns. `field->messages[status]` says it in words. */
enum {
    EQUIFUSE_FIELD_OK = 0,
    EQUIFUSE_FIELD_BAD_INDEX = 1,
    EQUIFUSE_FIELD_NO_MEMORY = 2,
    EQUIFUSE_FIELD_BAD_ARGUMENT = 3,
    EQUIFUSE_FIELD_WRONG_PROCESSOR = 4,
    EQUIFUSE_FIELD_UNKNOWN_ELEMENT = 5,
    EQUIFUSE_FIELD_INPUT_NOT_FINITE = 6,
    EQUIFUSE_FIELD_COINCIDENT_ATOMS = 7,
    EQUIFUSE_FIELD_RESULT_NOT_FINITE = 8,
    EQUIFUSE_FIELD_BAD_INFO = 9,
    EQUIFUSE_FIELD_WRONG_COMPOSITION = 10,
    EQUIFUSE_FIELD_NEEDS_ONE_RANK = 11,
    EQUIFUSE_FIELD_HALF_LIST = 12
};

/* Runs body(first, stop, closure) on ranges that cover [begin, end), in any order and on any threads, and then
   returns. A range should hold at least `grain` numbers. */
typedef void (*equifuse_parallel_for)(int64_t begin, int64_t end, int64_t grain,
                                      void (*body)(int64_t first, int64_t stop, void *closure), void *closure,
                                      void *context);

/* One step. Start from all zeros, and set what you need. */
typedef struct equifuse_step {
    /* The atoms. The first n_own are the ones to compute. The rest are ghosts: periodic images, or atoms of other
       ranks, within one cutoff. A program that gives a cell and shifts needs none. */
    int64_t n_own;
    int64_t n_ghosts;
    const int32_t *atomic_numbers; /* [n_own + n_ghosts] */
    const double *positions;       /* [n_own + n_ghosts][3] */
    const double *info;            /* [field->n_info], or NULL for the defaults */

    /* Each distinct atom has one row, which its images share. The own atoms have the first n_own rows, in order.
       The n_foreign rows after them are atoms of other ranks. */
    int64_t n_foreign;
    const int32_t *ghost_rows; /* [n_ghosts], each below n_own + n_foreign */

    /* The candidate pairs: every neighbour within the cutoff of every own atom, once. Pairs farther apart are
       skipped, so a list with a skin is fine. Give either pairs in any order, as vesin's full list holds them... */
    int64_t n_pairs;
    const int64_t *pairs;  /* [n_pairs][2]: an own atom i, then its neighbour j */
    const int32_t *shifts; /* [n_pairs][3], or NULL: j lies at positions[j] + shift * cell */
    const double *cell;    /* [3][3], a cell vector in each row; needed with shifts */
    /* ...or a list for each own atom, as LAMMPS's full list holds them. */
    const int32_t *n_neighbours;      /* [n_own] */
    const int32_t *const *neighbours; /* [n_own][n_neighbours[i]] */
    int64_t flag_bits;                /* bits to clear in each neighbour, such as LAMMPS's ~NEIGHMASK */

    /* Threads. Without a loop, the calling thread does everything. Results repeat bit for bit at one n_threads. */
    int64_t n_threads;
    equifuse_parallel_for parallel_for;

    /* Several ranks: give all three callbacks or none. The calling thread calls them, in the same order on every
       rank, even on one that has no atoms or meets an error. All ranks then return the same status. Only
       EQUIFUSE_FIELD_WRONG_PROCESSOR is returned at once, without any callback.
       `rows` is [n_own + n_foreign][row_bytes], and row_bytes is a multiple of field->real_bytes. */
    void (*forward)(void *rows, int64_t row_bytes, void *context); /* copy each foreign row's bits from its owner */
    void (*reverse)(void *rows, int64_t row_bytes, void *context); /* add each foreign row's reals to its owner's;
                                                                      the foreign rows may be overwritten */
    void (*sum)(double *numbers, int64_t count, void *context);    /* replace each by its sum over all ranks */
    void *context;                                                 /* passed to these and to parallel_for */

    /* Results, which are overwritten. Any array may be NULL. The caller adds foreign rows to their owners. */
    double *energies; /* [n_own], with the elements' constants */
    double *forces;   /* [n_own + n_foreign][3] */
    double *virials;  /* [n_own + n_foreign][3][3]: half of each pair's virial goes to each of its atoms */
    double energy;    /* of the own atoms */
    double virial[9]; /* [a][b] = -sum over pairs of vector[a] * dE/dvector[b]. Stress is -virial / volume */
    int64_t culprit;  /* after an error, an atom that caused it, or -1 if there is none on this rank */
} equifuse_step;

/* Memory that is kept from step to step. Start from all zeros. It serves one call at a time. */
typedef struct equifuse_workspace {
    int64_t opaque[16];
} equifuse_workspace;

/* An input for the whole structure, such as its charge. */
typedef struct equifuse_info {
    const char *name;
    const char *key;            /* its name in ASE's atoms.info */
    double default_value;       /* NaN if there is none */
    int64_t n_choices;          /* 0: its value is any number */
    const char *const *choices; /* [n_choices]: its value is the position of one of these */
} equifuse_info;

typedef struct equifuse_field {
    int64_t version; /* check that it is EQUIFUSE_FIELD_VERSION before reading on */
    const char *name;
    const char *written_by; /* the release of equifuse */
    const char *hash;       /* SHA-256 of the model's equations and weights, in hexadecimal */
    const char *length_unit;
    const char *energy_unit;
    double cutoff;

    int64_t n_elements;
    const int64_t *atomic_numbers; /* [n_elements] */
    const char *const *symbols;    /* [n_elements] */
    const int64_t *composition;    /* NULL, or [n_elements]: the model holds only for these counts of atoms, and
                                      for the default info */
    int64_t n_info;
    const equifuse_info *info; /* [n_info] */

    int64_t real_bytes;           /* of the network's numbers: 4 for float, 8 for double */
    int64_t widest_row_bytes;     /* the most that forward and reverse are given; 0 if they are never called */
    const char *needs_one_rank;   /* NULL, or why the model takes no callbacks and no foreign rows */

    int64_t n_messages;
    const char *const *messages; /* [n_messages], by status */

    int (*compute)(equifuse_step *step, equifuse_workspace *workspace);
    void (*release)(equifuse_workspace *workspace); /* frees its memory, and leaves it ready for use */
} equifuse_field;

#ifdef __cplusplus
}
#endif

#endif
