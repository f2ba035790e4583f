// pair_style equifuse [name value]...
// pair_coeff * * model.so element...
//
// It knows no model: all the arithmetic is behind the interface of equifuse_field.h.

#include "pair_equifuse.h"

#include "atom.h"
#include "comm.h"
#include "compute.h"
#include "error.h"
#include "force.h"
#include "memory.h"
#include "modify.h"
#include "neigh_list.h"
#include "neighbor.h"
#include "update.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <dlfcn.h>
#include <fstream>
#include <link.h>
#include <memory>

#if defined(_OPENMP)
#include <omp.h>
#endif

using namespace LAMMPS_NS;

namespace {

const int64_t NO_LABEL = -1;
const int GROUP_ALL = 1;                // its bit in an atom's mask
const double LARGEST_INSERTION = 18;    // in eV: exp(E / kT) overflows from here on, at room temperature
const double MASS_INVERSION = 1.05;     // no element outweighs a later one by this factor; Ar outweighs K by 1.02

// The entries of a 3 x 3 tensor in LAMMPS's order: xx, yy, zz, xy, xz, yz.
const int UPPER[6] = {0, 4, 8, 1, 2, 5}, LOWER[6] = {0, 4, 8, 3, 6, 7};

void add_tensor(double *six, const double *nine, double factor)
{
  for (int k = 0; k < 6; k++) six[k] += factor * 0.5 * (nine[UPPER[k]] + nine[LOWER[k]]);
}

std::string joined(const char *const *words, int64_t count)
{
  std::string text;
  for (int64_t k = 0; k < count; k++) text += std::string(k ? " " : "") + words[k];
  return text;
}

// Whether a library ends before its table of sections does, which comes last. Loading it could end in a bus error.
bool is_cut_short(const char *path)
{
  std::ifstream file(path, std::ios::binary);
  ElfW(Ehdr) header;
  if (!file.read(reinterpret_cast<char *>(&header), sizeof header) || std::memcmp(header.e_ident, ELFMAG, SELFMAG))
    return false;    // It is no library at all, which the loader says.
  const uint64_t size = file.seekg(0, std::ios::end).tellg();
  return size < header.e_shoff + header.e_shnum * header.e_shentsize;
}

// What the model calls during a step.
struct Context {
  EquifuseHalo &halo;
  MPI_Comm world;
  int64_t real_bytes;
  int n_threads;
};

void forward(void *rows, int64_t row_bytes, void *context)
{
  static_cast<Context *>(context)->halo.forward(rows, row_bytes);
}

void reverse(void *rows, int64_t row_bytes, void *context)
{
  Context &c = *static_cast<Context *>(context);
  if (c.real_bytes == sizeof(float))
    c.halo.reverse(static_cast<float *>(rows), row_bytes / sizeof(float));
  else
    c.halo.reverse(static_cast<double *>(rows), row_bytes / sizeof(double));
}

void sum(double *numbers, int64_t count, void *context)
{
  MPI_Allreduce(MPI_IN_PLACE, numbers, count, MPI_DOUBLE, MPI_SUM, static_cast<Context *>(context)->world);
}

void parallel_for(int64_t begin, int64_t end, int64_t grain, void (*body)(int64_t, int64_t, void *), void *closure,
                  void *context)
{
  const int n_threads = static_cast<Context *>(context)->n_threads;
  const int64_t count = end - begin;
  const int64_t parts = MAX(1, MIN(n_threads, count / MAX(grain, 1)));
#if defined(_OPENMP)
#pragma omp parallel for num_threads(n_threads) if (parts > 1)
#endif
  for (int64_t part = 0; part < parts; part++)
    body(begin + count * part / parts, begin + count * (part + 1) / parts, closure);
}

// As in LAMMPS itself, there is one thread unless OMP_NUM_THREADS or `package omp` asks for more.
int thread_count(const Comm *comm)
{
#if defined(_OPENMP)
  return std::getenv("OMP_NUM_THREADS") ? omp_get_max_threads() : comm->nthreads;
#else
  return comm->nthreads;
#endif
}

}    // namespace

PairEquifuse::PairEquifuse(LAMMPS *lmp) : Pair(lmp)
{
  single_enable = 0;
  restartinfo = 0;
  reinitflag = 0;
  one_coeff = 1;
  manybody_flag = 1;
  no_virial_fdotr_compute = 1;    // Forces go straight to their owners, so ghosts have none.
  centroidstressflag = CENTROID_NOTAVAIL;
  comm_forward = 1;
}

PairEquifuse::~PairEquifuse()
{
  close();
  if (allocated) {
    memory->destroy(setflag);
    memory->destroy(cutsq);
  }
}

// ---- The input script ----

void PairEquifuse::settings(int narg, char **arg)
{
  if (narg % 2)
    error->all(FLERR, "Pair style equifuse takes pairs of a name and a value, such as 'charge 1'. "
                      "The model's file goes in pair_coeff");
  keywords.clear();
  for (int k = 0; k < narg; k += 2) keywords[arg[k]] = arg[k + 1];
}

void PairEquifuse::coeff(int narg, char **arg)
{
  const int n = atom->ntypes;
  if (narg != 3 + n)
    error->all(FLERR, "Pair style equifuse needs 'pair_coeff * * model.so' and an element for each of the {} atom types. "
                      "Put spaces between the elements, and quotes around a path that has spaces", n);
  if (!allocated) {
    memory->create(setflag, n + 1, n + 1, "pair:setflag");
    memory->create(cutsq, n + 1, n + 1, "pair:cutsq");
    allocated = 1;
  }
  for (int i = 1; i <= n; i++)    // An error below leaves the style unset, not half set.
    for (int j = i; j <= n; j++) setflag[i][j] = 0;

  open(arg[2]);
  element_of_type.assign(n + 1, EQUIFUSE_ABSENT);
  for (int i = 1; i <= n; i++) element_of_type[i] = atomic_number(arg[2 + i]);
  for (int i = 1; i <= n; i++)
    for (int j = i; j <= n; j++)
      setflag[i][j] = element_of_type[i] != EQUIFUSE_ABSENT && element_of_type[j] != EQUIFUSE_ABSENT;
}

void PairEquifuse::open(const std::string &name)
{
  close();
  // The loader knows a library by its path, and a relative one could name another instance's model.
  const std::string found = utils::get_potential_file_path(name);
  const std::unique_ptr<char, void (*)(void *)> path(realpath(found.c_str(), nullptr), std::free);
  if (!path) error->one(FLERR, "Pair style equifuse cannot find the model {}", name);
  if (is_cut_short(path.get())) error->one(FLERR, "The model {} is only part of a file. Copy or compile it again", name);
  library = dlopen(path.get(), RTLD_NOW | RTLD_LOCAL);
  const void *symbol = library ? dlsym(library, EQUIFUSE_FIELD_SYMBOL) : nullptr;
  if (!symbol)
    error->one(FLERR, "{} is not a model that 'equifuse lammps' compiled for this kind of machine: {}", name, dlerror());
  const equifuse_field *opened = static_cast<const equifuse_field *>(symbol);
  if (opened->version != EQUIFUSE_FIELD_VERSION)
    error->all(FLERR, "The model {} and pair style equifuse come from different releases of equifuse. "
                      "Run 'equifuse lammps' again", name);
  field = opened;
  if (comm->me == 0)
    utils::logmesg(lmp, "Model {}, compiled by equifuse {}: cutoff {} {}, float{}, SHA-256 {}\n", name,
                   field->written_by, field->cutoff, field->length_unit, 8 * field->real_bytes, field->hash);
}

void PairEquifuse::close()
{
  if (field) field->release(&workspace);
  if (library) dlclose(library);
  field = nullptr;
  library = nullptr;
}

int32_t PairEquifuse::atomic_number(const std::string &symbol)
{
  if (symbol == "NULL") return EQUIFUSE_ABSENT;
  for (int64_t k = 0; k < field->n_elements; k++)
    if (symbol == field->symbols[k]) return field->atomic_numbers[k];
  error->all(FLERR, "The model was compiled for the elements {}, but pair_coeff names {}",
             joined(field->symbols, field->n_elements), symbol);
}

void PairEquifuse::read_info()
{
  std::map<std::string, std::string> unread = keywords;
  std::string names;
  info.clear();
  for (int64_t k = 0; k < field->n_info; k++) {
    const equifuse_info &input = field->info[k];
    const bool is_given = unread.erase(input.name);
    if (!is_given && std::isnan(input.default_value))
      error->all(FLERR, "The model needs its {0}: write 'pair_style equifuse {0} VALUE'", input.name);
    info.push_back(is_given ? info_value(input, keywords[input.name]) : input.default_value);
    names += std::string(" ") + input.name;
  }
  if (!unread.empty())
    error->all(FLERR, "Pair style equifuse got '{}', but the model takes{}", unread.begin()->first,
               names.empty() ? " no such inputs" : names);
}

double PairEquifuse::info_value(const equifuse_info &input, const std::string &word)
{
  if (!input.n_choices) return utils::numeric(FLERR, word, false, lmp);
  for (int64_t k = 0; k < input.n_choices; k++)
    if (word == input.choices[k] || word == std::string("+") + input.choices[k]) return k;
  error->all(FLERR, "The model's {} cannot be {}. The choices are {}", input.name, word,
             joined(input.choices, input.n_choices));
}

void PairEquifuse::init_style()
{
  if (!field) error->all(FLERR, "Pair style equifuse has no model: pair_coeff names it");
  read_info();

  const std::string units = update->unit_style;
  if (units != "metal" && units != "real")
    error->all(FLERR, "Pair style equifuse needs units metal or real, but they are {}", units);
  electronvolt = units == "real" ? utils::get_conversion_factor(utils::ENERGY, utils::METAL2REAL) : 1.0;

  if (comm->nprocs > 1 && field->needs_one_rank)
    error->all(FLERR, "This model runs on one MPI rank only: {}. Use OMP_NUM_THREADS instead", field->needs_one_rank);
  for (const Compute *compute : modify->get_compute_list())
    if (utils::strmatch(compute->style, "^heat/flux") || utils::strmatch(compute->style, "/tally$"))
      error->all(FLERR, "Pair style equifuse cannot serve compute {}, which takes the energy for a sum over pairs",
                 compute->style);
  refuse_overflowing_insertions();
  if (comm->me == 0) warn_of_swapped_elements();

  neighbor->add_request(this, NeighConst::REQ_FULL);
}

// A data file does not say which element a type is, but its masses hint at it. They may be altered on purpose.
void PairEquifuse::warn_of_swapped_elements()
{
  if (!atom->mass) return;
  for (int i = 1; i <= atom->ntypes; i++)
    for (int j = 1; j <= atom->ntypes; j++) {
      const int32_t earlier = element_of_type[i], later = element_of_type[j];
      if (earlier == EQUIFUSE_ABSENT || later == EQUIFUSE_ABSENT || earlier >= later) continue;
      if (!atom->mass_setflag[i] || !atom->mass_setflag[j] || atom->mass[i] <= MASS_INVERSION * atom->mass[j]) continue;
      error->warning(FLERR, "Are the elements of pair_coeff in the order of the atom types? It gives type {} (mass {:.4g}) "
                            "a lighter element than type {} (mass {:.4g})", i, atom->mass[i], j, atom->mass[j]);
      return;
    }
}

// These fixes take exp(E / kT) of an inserted atom's whole energy. Where that overflows, they reject every move in
// silence. For a molecule they have the keyword intra_energy.
void PairEquifuse::refuse_overflowing_insertions()
{
  const bool inserts = !modify->get_fix_by_style("^gcmc").empty() || !modify->get_fix_by_style("^widom").empty();
  if (!inserts || atom->nmolecule) return;
  for (int type = 1; type <= atom->ntypes; type++) {
    const double origin[3] = {0, 0, 0};
    const int32_t none = 0, *const no_neighbours = &none;
    equifuse_step lone{};
    lone.n_own = 1;
    lone.atomic_numbers = &element_of_type[type];
    lone.positions = origin;
    lone.info = info.data();
    lone.n_neighbours = &none;
    lone.neighbours = &no_neighbours;
    if (field->compute(&lone, &workspace) == EQUIFUSE_FIELD_OK && std::fabs(lone.energy) > LARGEST_INSERTION)
      error->all(FLERR, "A lone atom of type {} has {:.6g} eV, which overflows in fix gcmc and fix widom. "
                        "Compile the model with 'equifuse lammps --lone-atoms-at-zero'", type, lone.energy);
  }
}

double PairEquifuse::init_one(int i, int j)
{
  if (!setflag[i][j]) error->all(FLERR, "All pair coeffs are not set");
  return field->cutoff;
}

// ---- Each new neighbour list ----

void PairEquifuse::choose_atoms()
{
  // The list leaves out other styles' atoms. Fix gcmc tries a deletion by taking an atom out of every group.
  chosen.clear();
  labels.assign(atom->nlocal + atom->nghost, NO_LABEL);
  for (int k = 0; k < list->inum; k++) {
    const int i = list->ilist[k];
    if (!(atom->mask[i] & GROUP_ALL)) continue;
    labels[i] = EquifuseHalo::label(comm->me, chosen.size());
    chosen.push_back(i);
  }
  n_own = chosen.size();
  comm->forward_comm(this);
  refuse_special_bonds();
  refuse_exclusions();
  copy_neighbours();

  std::vector<int64_t> ghosts;
  for (size_t k = n_own; k < chosen.size(); k++) ghosts.push_back(labels[chosen[k]]);
  halo.plan(world, n_own, ghosts);
  ghost_rows.clear();
  for (int64_t ghost : ghosts) ghost_rows.push_back(halo.row_of(ghost));
  lists_seen = neighbor->ncalls;
}

int PairEquifuse::pack_forward_comm(int n, int *atoms, double *buffer, int, int *)
{
  for (int k = 0; k < n; k++) buffer[k] = ubuf(labels[atoms[k]]).d;
  return n;
}

void PairEquifuse::unpack_forward_comm(int n, int first, double *buffer)
{
  for (int k = 0; k < n; k++) labels[first + k] = ubuf(buffer[k]).i;
}

// Writes the list in terms of the chosen atoms, and adds to them each ghost that it names.
void PairEquifuse::copy_neighbours()
{
  std::vector<int32_t> place(labels.size(), -1);
  size_t most = 0;
  for (int k = 0; k < n_own; k++) {
    place[chosen[k]] = k;
    most += list->numneigh[chosen[k]];
  }
  all_neighbours.resize(most);
  n_neighbours.resize(n_own);
  neighbours.resize(n_own);

  int32_t *next = all_neighbours.data();
  for (int k = 0; k < n_own; k++) {
    const int i = chosen[k];
    neighbours[k] = next;
    for (int m = 0; m < list->numneigh[i]; m++) {
      const int j = list->firstneigh[i][m] & NEIGHMASK;
      if (labels[j] == NO_LABEL) continue;
      if (place[j] < 0) {
        place[j] = chosen.size();
        chosen.push_back(j);
      }
      *next++ = place[j];
    }
    n_neighbours[k] = next - neighbours[k];
  }
}

void PairEquifuse::refuse_special_bonds()
{
  if (atom->molecular == Atom::ATOMIC) return;
  int hidden = 0;
  for (int level = 0; level < 3; level++) {    // 1-2, 1-3 and 1-4 neighbours
    if (neighbor->special_flag[level + 1]) continue;
    for (int k = 0; k < n_own; k++) {
      const int i = chosen[k];
      if (atom->molecular == Atom::TEMPLATE)
        hidden |= atom->molindex[i] >= 0;
      else
        hidden |= atom->nspecial[i][level] > (level ? atom->nspecial[i][level - 1] : 0);
    }
  }
  MPI_Allreduce(MPI_IN_PLACE, &hidden, 1, MPI_INT, MPI_MAX, world);
  if (hidden)
    error->all(FLERR, "Pair style equifuse needs all neighbours, but special_bonds hides the bonded ones. Use "
                      "'special_bonds lj/coul 1 1 1', or 1e-100 in place of each 0 if another style must skip them");
}

// Leaving out the pairs within a frozen group is harmless for a pair potential. Here it changes every force nearby.
void PairEquifuse::refuse_exclusions()
{
  if (!neighbor->exclude) return;
  auto sees_any = [this](int group_bit) {
    int found = std::any_of(chosen.begin(), chosen.end(), [&](int i) { return atom->mask[i] & group_bit; });
    MPI_Allreduce(MPI_IN_PLACE, &found, 1, MPI_INT, MPI_MAX, world);
    return found;
  };
  auto is_ours = [this](int type) { return element_of_type[type] != EQUIFUSE_ABSENT; };
  bool hidden = false;
  for (int k = 0; k < neighbor->nex_type; k++) hidden |= is_ours(neighbor->ex1_type[k]) && is_ours(neighbor->ex2_type[k]);
  for (int k = 0; k < neighbor->nex_group; k++) hidden |= sees_any(neighbor->ex1_bit[k]) && sees_any(neighbor->ex2_bit[k]);
  for (int k = 0; k < neighbor->nex_mol; k++) hidden |= sees_any(neighbor->ex_mol_bit[k]);
  if (hidden) error->all(FLERR, "Pair style equifuse needs all neighbours, but neigh_modify exclude hides some");
}

// ---- Each step ----

void PairEquifuse::compute(int eflag, int vflag)
{
  ev_init(eflag, vflag);
  if (neighbor->ago == 0 || neighbor->ncalls != lists_seen) choose_atoms();

  Context context{halo, world, field->real_bytes, thread_count(comm)};
  equifuse_step step = describe_step();
  step.context = &context;
  step.n_threads = context.n_threads;
  step.parallel_for = parallel_for;
  if (comm->nprocs > 1) {
    step.forward = forward;
    step.reverse = reverse;
    step.sum = sum;
  }
  const int status = field->compute(&step, &workspace);
  if (status != EQUIFUSE_FIELD_OK) fail(status, step.culprit);
  add_results(step);
}

equifuse_step PairEquifuse::describe_step()
{
  atomic_numbers.resize(chosen.size());
  positions.resize(3 * chosen.size());
  for (size_t k = 0; k < chosen.size(); k++) {
    atomic_numbers[k] = element_of_type[atom->type[chosen[k]]];    // Fix atom/swap changes types and keeps the list.
    std::copy_n(atom->x[chosen[k]], 3, &positions[3 * k]);
  }
  const size_t n_rows = n_own + halo.n_foreign();
  energies.resize(eflag_atom ? n_own : 0);
  forces.resize(3 * n_rows);
  virials.resize(vflag_atom ? 9 * n_rows + 1 : 0);    // Never empty: every rank must be seen to ask for them.

  equifuse_step step{};
  step.n_own = n_own;
  step.n_ghosts = ghost_rows.size();
  step.atomic_numbers = atomic_numbers.data();
  step.positions = positions.data();
  step.info = info.data();
  step.n_foreign = halo.n_foreign();
  step.ghost_rows = ghost_rows.data();
  step.n_neighbours = n_neighbours.data();
  step.neighbours = neighbours.data();
  step.energies = eflag_atom ? energies.data() : nullptr;
  step.forces = forces.data();
  step.virials = vflag_atom ? virials.data() : nullptr;
  return step;
}

void PairEquifuse::add_results(const equifuse_step &step)
{
  halo.reverse(forces.data(), 3);
  if (vflag_atom) halo.reverse(virials.data(), 9);
  for (size_t k = 0; k < size_t(n_own); k++) {
    const int i = chosen[k];
    for (int axis = 0; axis < 3; axis++) atom->f[i][axis] += electronvolt * forces[3 * k + axis];
    if (eflag_atom) eatom[i] += electronvolt * energies[k];
    if (vflag_atom) add_tensor(vatom[i], &virials[9 * k], electronvolt);
  }
  if (eflag_global) eng_vdwl += electronvolt * step.energy;
  if (vflag_global) add_tensor(virial, step.virial, electronvolt);
}

void PairEquifuse::fail(int status, int64_t culprit)
{
  const std::string message = std::string("Pair style equifuse: ") + field->messages[status];
  if (status == EQUIFUSE_FIELD_WRONG_PROCESSOR) error->one(FLERR, message);    // The other ranks cannot know of it.

  // One rank that has a culprit tells the others its ID, and that of an atom in the same place.
  int teller = culprit < 0 ? comm->nprocs : comm->me;
  MPI_Allreduce(MPI_IN_PLACE, &teller, 1, MPI_INT, MPI_MIN, world);
  if (teller == comm->nprocs || !atom->tag_enable) error->all(FLERR, message);
  tagint ids[2] = {0, 0};
  for (size_t k = 0; comm->me == teller && k < chosen.size(); k++) {
    if (int64_t(k) == culprit)
      ids[0] = atom->tag[chosen[k]];
    else if (std::equal(&positions[3 * k], &positions[3 * k] + 3, &positions[3 * culprit]))
      ids[1] = atom->tag[chosen[k]];
  }
  MPI_Bcast(ids, 2, MPI_LMP_TAGINT, teller, world);
  if (ids[1]) error->all(FLERR, "{} (atoms {} and {})", message, MIN(ids[0], ids[1]), MAX(ids[0], ids[1]));
  error->all(FLERR, "{} (atom {})", message, ids[0]);
}
