// What `plugin load` opens. It checks that this LAMMPS is the one it was built for, and only then opens the pair style.
//
// The pair style would not load into another LAMMPS, or would crash it. So it is a library of its own, PAIR_LIBRARY,
// and this one uses only LAMMPS's C functions, which are the same in every build.

#include "lmptype.h"

#include <cstdio>
#include <dlfcn.h>
#include <mpi.h>
#include <string>

extern "C" {
int lammps_version(void *);
int lammps_extract_setting(void *, const char *);
int lammps_config_has_mpi_support();    // the size of an MPI_Comm, or 0 without MPI
}

namespace {

#if defined(MPI_STUBS)
const int COMMUNICATOR_BYTES = 0;
#else
const int COMMUNICATOR_BYTES = sizeof(MPI_Comm);
#endif

// What LAMMPS's registration function reads. No binary package has the header that declares it.
struct Description {
  const char *version, *style, *name, *info, *author;
  void *creator, *handle;
};

std::string mpi_family(int communicator_bytes)
{
  if (!communicator_bytes) return "no MPI";
  return communicator_bytes == sizeof(int) ? "an MPI like MPICH" : "an MPI like Open MPI";
}

std::string mismatch(const std::string &built, const std::string &found)
{
  return built == found ? "" : "It was built for " + built + ", but this LAMMPS has " + found + ". ";
}

std::string mismatches(void *lammps)
{
  using std::to_string;
  const int id_bytes = lammps_extract_setting(lammps, "tagint");
  return mismatch("version " + to_string(BUILT_FOR_VERSION), "version " + to_string(lammps_version(lammps))) +
      mismatch(to_string(8 * sizeof(LAMMPS_NS::tagint)) + "-bit atom IDs", to_string(8 * id_bytes) + "-bit atom IDs") +
      mismatch(mpi_family(COMMUNICATOR_BYTES), mpi_family(lammps_config_has_mpi_support()));
}

std::string beside_this_file(const char *name)
{
  Dl_info self;
  dladdr(&COMMUNICATOR_BYTES, &self);
  const std::string path = self.dli_fname;
  return path.substr(0, path.rfind('/') + 1) + name;
}

}    // namespace

extern "C" void lammpsplugin_init(void *lammps, void *handle, void *registration)
{
  std::string trouble = mismatches(lammps);
  if (trouble.empty()) {
    void *library = dlopen(beside_this_file(PAIR_LIBRARY).c_str(), RTLD_NOW | RTLD_LOCAL);
    if (void *creator = library ? dlsym(library, "equifuse_create_pair") : nullptr) {
      Description plugin{nullptr, "pair", "equifuse", "pair style equifuse", "equifuse", creator, handle};
      reinterpret_cast<void (*)(Description *, void *)>(registration)(&plugin, lammps);
      return;
    }
    trouble = std::string(dlerror()) + ". ";
  }
  if (lammps_extract_setting(lammps, "world_rank") <= 0)
    std::fprintf(stderr, "ERROR: The equifuse plugin does not fit. %sRun 'equifuse lammps' for this LAMMPS.\n",
                 trouble.c_str());
}
