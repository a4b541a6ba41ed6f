// Checks the CPU kernels without Python, so that they can run under sanitizers and emulators.
// Prints one line for each instruction set.
#include "checks.h"

int main() {
  using namespace pyzsl::test;
  Random random(1);
  test_operations(random);
  test_plans(random);
  test_prototype_tables(random);
  test_shortcuts(random);

  bool failed = false;
  for (const auto& [set, tally] : tallies) {
    std::printf("%s: %ld checks, %ld failures\n", set.c_str(), long(tally.checks),
                long(tally.failures));
    failed |= tally.failures > 0;
  }
  return failed;
}
