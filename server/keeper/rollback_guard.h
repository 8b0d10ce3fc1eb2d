// Prevents a supervisor of release 0.2 from rolling back to a binary that cannot read the state.
//
// That supervisor rolls back if the new server exits with kCannotStart, or terminates within 5 s of
// its start other than by SIGKILL. It does not check whether the state format has been raised.
#pragma once

namespace kvkeep {

// Converts fatal signals to SIGKILL for the next 5 s. Call it just before raising the format.
void ArmRollbackGuard();

// Exits with kCannotStart, or raises SIGKILL if the guard has been armed.
[[noreturn]] void ExitAfterFailedStart();

}  // namespace kvkeep
