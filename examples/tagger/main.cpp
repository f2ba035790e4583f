// Tag jets without Python. From the root of the repository:
//
//     python examples/export_tagger.py
//     cmake -S examples/tagger -B build/tag_jets && cmake --build build/tag_jets
//     build/tag_jets/tag_jets < build/jets.txt
//
// Each jet is its number of particles, then E, px, py and pz of each in GeV. One score is printed for each jet.

#include <cstdint>
#include <iostream>
#include <stdexcept>
#include <string>
#include <vector>

#include "tagger.h"

// Jets that lie end to end. Jet j has the particles from offsets[j] up to offsets[j + 1].
struct Jets {
    std::vector<float> momenta;
    std::vector<std::int64_t> offsets{0};
};

Jets read_jets(std::istream &input) {
    Jets jets;
    for (std::int64_t particles; input >> particles;) {
        if (particles < 0) throw std::runtime_error("A jet cannot have " + std::to_string(particles) + " particles.");
        for (std::int64_t particle = 0; particle < particles; particle++) {
            float e, px, py, pz;
            if (!(input >> e >> px >> py >> pz)) throw std::runtime_error("Expected E, px, py and pz of a particle.");
            jets.momenta.insert(jets.momenta.end(), {e, px, py, pz});
        }
        jets.offsets.push_back(jets.offsets.back() + particles);
    }
    if (!input.eof()) throw std::runtime_error("Expected the number of particles in a jet.");
    return jets;
}

// The features, the beams and the pooling are all inside the model.
std::vector<float> tag(const Jets &jets) {
    std::vector<float> scores(jets.offsets.size() - 1);
    const int status =
        tagger_run(jets.offsets.back(), scores.size(), jets.momenta.data(), jets.offsets.data(), scores.data());
    if (status != EQUIFUSE_OK) throw std::runtime_error("The model returned the status " + std::to_string(status) + ".");
    return scores;
}

int main() {
    try {
        for (const float score : tag(read_jets(std::cin))) std::cout << std::fixed << score << '\n';
    } catch (const std::runtime_error &error) {
        std::cerr << error.what() << '\n';
        return 1;
    }
}
