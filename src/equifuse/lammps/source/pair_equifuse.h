// pair_style equifuse: hands LAMMPS's atoms and neighbours to a model that `equifuse lammps` compiled.

#ifdef PAIR_CLASS
// clang-format off
PairStyle(equifuse,PairEquifuse);
// clang-format on
#else

#ifndef LMP_PAIR_EQUIFUSE_H
#define LMP_PAIR_EQUIFUSE_H

#include "equifuse_field.h"
#include "equifuse_halo.h"
#include "pair.h"

#include <map>
#include <string>
#include <vector>

namespace LAMMPS_NS {

class PairEquifuse : public Pair {
 public:
  PairEquifuse(class LAMMPS *);
  ~PairEquifuse() override;

  void settings(int, char **) override;
  void coeff(int, char **) override;
  void init_style() override;
  double init_one(int, int) override;
  void compute(int, int) override;

  int pack_forward_comm(int, int *, double *, int, int *) override;
  void unpack_forward_comm(int, int, double *) override;

 private:
  // The model, and what the input script says about it.
  void *library = nullptr;
  const equifuse_field *field = nullptr;
  equifuse_workspace workspace{};
  std::map<std::string, std::string> keywords;
  std::vector<double> info;
  std::vector<int32_t> element_of_type;
  double electronvolt = 1.0;    // in LAMMPS's unit of energy

  // The atoms that the model sees, chosen anew with each neighbour list: n_own of this rank, then ghosts.
  bigint lists_seen = -1;
  int n_own = 0;
  std::vector<int> chosen;        // their indices in LAMMPS's arrays
  std::vector<int64_t> labels;    // of all LAMMPS's atoms and ghosts
  std::vector<int32_t> ghost_rows, n_neighbours, all_neighbours;
  std::vector<const int32_t *> neighbours;
  EquifuseHalo halo;

  // The arrays of one step.
  std::vector<int32_t> atomic_numbers;
  std::vector<double> positions, energies, forces, virials;

  void open(const std::string &);
  void close();
  int32_t atomic_number(const std::string &);
  void read_info();
  double info_value(const equifuse_info &, const std::string &);
  void warn_of_swapped_elements();
  void refuse_overflowing_insertions();

  void choose_atoms();
  void copy_neighbours();
  void refuse_special_bonds();
  void refuse_exclusions();
  equifuse_step describe_step();
  void add_results(const equifuse_step &);
  void fail(int, int64_t);
};

}    // namespace LAMMPS_NS

#endif
#endif
