// The checks that have files of their own, and how any check fails.

#pragma once

#include <cstdio>
#include <cstdlib>
#include <string>

namespace sanitizers {

inline void Expect(bool condition, const std::string& complaint) {
  if (condition) return;
  std::fprintf(stderr, "FAILED: %s\n", complaint.c_str());
  std::_Exit(EXIT_FAILURE);
}

void HelpersShareTheHostsProduct();
void SpoiltTablesStayWithinTheirBuffers();

}  // namespace sanitizers
