! Prints how many ranks share a window. BINDING is 77, 90 or 2008.
program sharers
    use, intrinsic :: iso_c_binding, only: c_ptr
#if BINDING == 2008
    use mpi_f08
#elif BINDING == 90
    use mpi
#endif
    implicit none
#if BINDING == 77
    include 'mpif.h'
#endif
#if BINDING == 2008
    type(MPI_Comm) :: node
    type(MPI_Win) :: window
#else
    integer :: node, window
#endif
    integer :: rank, count, error
    integer(MPI_ADDRESS_KIND) :: bytes = 8
    type(c_ptr) :: own

    call MPI_Init(error)
    call MPI_Comm_rank(MPI_COMM_WORLD, rank, error)
    call MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, node, error)
    call MPI_Comm_size(node, count, error)
    call MPI_Win_allocate_shared(bytes, 8, MPI_INFO_NULL, node, own, window, error)
    call MPI_Win_free(window, error)
    if (rank == 0) print '(i0)', count
    call MPI_Finalize(error)
end program
