// A process whose main thread calls pthread_exit ends with its last thread. Ours must not count.
#pragma once

namespace pinwatch::notifier::last_thread {

// On the main thread, at load and in the child of a fork.
void note_main_thread();

// When threads of ours may start. It does nothing until the main thread has ended.
void keep_watch();

}  // namespace pinwatch::notifier::last_thread
