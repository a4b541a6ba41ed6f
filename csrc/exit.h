// Keeps a daemon thread that is computing when Python exits from aborting the process.
//
// Before 3.14, Python ends such a thread with pthread_exit once it asks for the GIL again. That
// unwinds into the destructor that asked, which may not throw, and so into std::terminate. torch's
// operators end the same way. The thread is parked there instead, as Python 3.14 parks it itself.
#pragma once

#include <pybind11/pybind11.h>
#include <unistd.h>

#include <cstdlib>
#include <exception>
#include <thread>

namespace pyzsl {

inline void park_threads_at_exit() {
  static std::thread::id exiting;
  static std::terminate_handler previous;
  pybind11::module_::import("atexit").attr("register")(pybind11::cpp_function([] {
    exiting = std::this_thread::get_id();
    previous = std::set_terminate([] {
      while (!Py_IsInitialized() && std::this_thread::get_id() != exiting) pause();
      previous();
      std::abort();
    });
  }));
}

}  // namespace pyzsl
