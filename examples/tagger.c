/* Tag jets without Python. First run export_tagger.py, which writes the model and some jets. Then:

       cc -O2 -Ibuild examples/tagger.c build/tagger.o -lm -o build/tagger
       build/tagger < build/jets.txt

   Each jet is its number of particles, then px, py and pz of each in GeV. One logit is printed for each jet. */

#include <math.h>
#include <stdio.h>

#include "tagger.h"

#define MOST_PARTICLES 256

static float multivectors[MOST_PARTICLES][TAGGER_IN_MULTIVECTORS_SIZE], scalars[MOST_PARTICLES];
static float unused[MOST_PARTICLES][TAGGER_OUT_0_SIZE], votes[MOST_PARTICLES];

/* The inputs of export_tagger.features. Returns whether the particle could be read. */
static int read_particle(int i) {
    double x, y, z;
    if (scanf("%lf %lf %lf", &x, &y, &z) != 3) return 0;
    const double momentum[4] = {sqrt(x * x + y * y + z * z), x, y, z};
    for (int k = 0; k < 4; k++) multivectors[i][1 + k] = (float)(momentum[k] / 20);
    scalars[i] = (float)log(hypot(x, y) / 5);
    return 1;
}

int main(void) {
    int count;
    while (scanf("%d", &count) == 1) {
        if (count < 1 || count > MOST_PARTICLES) {
            fprintf(stderr, "A jet has from 1 to %d particles, but got %d.\n", MOST_PARTICLES, count);
            return 1;
        }
        for (int i = 0; i < count; i++) {
            if (!read_particle(i)) {
                fprintf(stderr, "Expected px, py and pz of particle %d.\n", i + 1);
                return 1;
            }
        }
        const int64_t offsets[] = {0, count}; /* One jet. Several may lie end to end in a call. */
        const int status = tagger_run(count, 1, multivectors[0], scalars, offsets, unused[0], votes);
        if (status != EQUIFUSE_OK) {
            fprintf(stderr, "The model returned the status %d of tagger.h.\n", status);
            return 1;
        }
        double sum = 0;
        for (int i = 0; i < count; i++) sum += votes[i];
        printf("%.6f\n", sum / count);
    }
    return 0;
}
