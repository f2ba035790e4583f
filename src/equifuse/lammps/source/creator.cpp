// The function by which the plugin makes a pair style. A LAMMPS that has the style built in does not need it.

#include "pair_equifuse.h"

extern "C" void *equifuse_create_pair(void *lammps)
{
  return new LAMMPS_NS::PairEquifuse(static_cast<LAMMPS_NS::LAMMPS *>(lammps));
}
