! Rank 1 overflows its stack, under the handlers of gfortran's run-time library.
program overflow
    use mpi
    implicit none
    integer :: rank, error

    call MPI_Init(error)
    call MPI_Comm_rank(MPI_COMM_WORLD, rank, error)
    if (rank == 1) call descend(1)
    call MPI_Finalize(error)
end program

recursive subroutine descend(depth)
    implicit none
    integer, intent(in) :: depth

    if (depth > 0) call descend(depth + 1)
    print *, depth
end subroutine
