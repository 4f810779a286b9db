! Sums the ranks' numbers before and after the gate "restore". BINDING is 77, 90 or 2008.
program sum_ranks
#if BINDING == 2008
    use mpi_f08
#elif BINDING == 90
    use mpi
#endif
    use iso_fortran_env, only: error_unit
    implicit none
#if BINDING == 77
    include 'mpif.h'
#endif
    integer :: rank, total, error
    logical :: found

    call MPI_Init(error)
    inquire (file='no-fresh-start', exist=found)
    if (found) call MPI_Abort(MPI_COMM_WORLD, 3, error)
    call MPI_Comm_rank(MPI_COMM_WORLD, rank, error)
    total = rank + 1
    call MPI_Allreduce(MPI_IN_PLACE, total, 1, MPI_INTEGER, MPI_SUM, MPI_COMM_WORLD, error)

    write (error_unit, '(a, i0, a)') 'rank ', rank, ' waits at gate restore'
    do while (.not. found)
        inquire (file='gate-restore', exist=found)
    end do

    call MPI_Allreduce(MPI_IN_PLACE, total, 1, MPI_INTEGER, MPI_SUM, MPI_COMM_WORLD, error)
    if (rank == 0) print '(a, i0)', 'total ', total
    call MPI_Finalize(error)
end program
