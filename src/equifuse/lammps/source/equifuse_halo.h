// Moves rows of numbers between the rank that owns an atom and the ranks that have it as a neighbour.
//
// LAMMPS's own exchange would move a row for every ghost: for each periodic image, and as far out as the widest style
// of an overlay reaches. So it carries only labels, which say who owns each ghost. The rows then go straight from
// owner to reader, once for each atom.

#ifndef LMP_EQUIFUSE_HALO_H
#define LMP_EQUIFUSE_HALO_H

#include <mpi.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <vector>

namespace LAMMPS_NS {

// An array of rows holds those of this rank's own atoms, then the foreign ones in the order of their labels.
class EquifuseHalo {
 public:
  static int64_t label(int rank, int row) { return int64_t(rank) << 32 | row; }

  // Learns which rows to send where, from the labels of the ghosts in use. All ranks call it together.
  void plan(MPI_Comm communicator, int own_rows, const std::vector<int64_t> &ghosts)
  {
    int n_ranks;
    world = communicator;
    n_own = own_rows;
    MPI_Comm_rank(world, &me);
    MPI_Comm_size(world, &n_ranks);

    foreign.clear();
    for (int64_t ghost : ghosts)
      if (rank_in(ghost) != me) foreign.push_back(ghost);
    std::sort(foreign.begin(), foreign.end());
    foreign.erase(std::unique(foreign.begin(), foreign.end()), foreign.end());

    std::vector<int> wanted;
    n_wanted.assign(n_ranks, 0);
    n_lent.assign(n_ranks, 0);
    for (int64_t atom : foreign) {
      wanted.push_back(row_in(atom));
      n_wanted[rank_in(atom)]++;
    }
    MPI_Alltoall(n_wanted.data(), 1, MPI_INT, n_lent.data(), 1, MPI_INT, world);
    size_t total = 0;
    for (int count : n_lent) total += count;
    lent.resize(total);
    swap(wanted.data(), n_wanted, lent.data(), n_lent, sizeof(int));
  }

  int n_foreign() const { return foreign.size(); }

  // The row of a ghost. All periodic images of an atom share one.
  int row_of(int64_t ghost) const
  {
    if (rank_in(ghost) == me) return row_in(ghost);
    return n_own + (std::lower_bound(foreign.begin(), foreign.end(), ghost) - foreign.begin());
  }

  // Copies each foreign row from its owner.
  void forward(void *array, size_t row_bytes)
  {
    char *rows = static_cast<char *>(array);
    buffer.resize(std::max(buffer.size(), lent.size() * row_bytes));
    for (size_t k = 0; k < lent.size(); k++)
      std::memcpy(buffer.data() + k * row_bytes, rows + lent[k] * row_bytes, row_bytes);
    swap(buffer.data(), n_lent, rows + n_own * row_bytes, n_wanted, row_bytes);
  }

  // Adds each foreign row to its owner's.
  template <typename Real> void reverse(Real *rows, size_t width)
  {
    buffer.resize(std::max(buffer.size(), lent.size() * width * sizeof(Real)));
    swap(rows + n_own * width, n_wanted, buffer.data(), n_lent, width * sizeof(Real));
    const Real *returned = reinterpret_cast<const Real *>(buffer.data());
    for (size_t k = 0; k < lent.size(); k++)
      for (size_t c = 0; c < width; c++) rows[lent[k] * width + c] += returned[k * width + c];
  }

 private:
  MPI_Comm world;
  int me = 0, n_own = 0;
  std::vector<int64_t> foreign;         // labels, ascending
  std::vector<int> lent;                // own rows that other ranks read, by rank
  std::vector<int> n_wanted, n_lent;    // for each rank
  std::vector<char> buffer;

  static int rank_in(int64_t label) { return label >> 32; }
  static int row_in(int64_t label) { return label & 0xFFFFFFFF; }

  // Sends each rank its run of rows, and receives a run from each.
  void swap(void *out, const std::vector<int> &n_out, void *in, const std::vector<int> &n_in, size_t row_bytes)
  {
    if (foreign.empty() && lent.empty()) return;
    MPI_Datatype row;
    MPI_Type_contiguous(row_bytes, MPI_BYTE, &row);
    MPI_Type_commit(&row);
    std::vector<MPI_Request> requests;
    char *from = static_cast<char *>(out), *to = static_cast<char *>(in);
    for (size_t rank = 0; rank < n_in.size(); rank++) {
      if (n_in[rank]) {
        requests.emplace_back();
        MPI_Irecv(to, n_in[rank], row, rank, 0, world, &requests.back());
        to += n_in[rank] * row_bytes;
      }
      if (n_out[rank]) {
        requests.emplace_back();
        MPI_Isend(from, n_out[rank], row, rank, 0, world, &requests.back());
        from += n_out[rank] * row_bytes;
      }
    }
    std::vector<MPI_Status> statuses(requests.size());
    MPI_Waitall(requests.size(), requests.data(), statuses.data());
    MPI_Type_free(&row);
  }
};

}    // namespace LAMMPS_NS

#endif
