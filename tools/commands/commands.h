// Each returns the status to exit with.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "tools/analysis/analysis.h"

namespace pinwatch::tool {

struct RunOptions {
  bool all_changes = false;
  uint32_t stack_depth = 0;                     // 0: as the environment says
  std::map<std::string, std::string> settings;  // by the name of their variable
  std::vector<std::string> command;
};

struct TopOptions {
  double interval = 1;
  unsigned count = 0;  // of tables; 0 is no end
  bool as_json = false;
};

struct DoctorOptions {
  bool as_json = false;
  std::string least_mode;  // or empty
};

int run(const RunOptions& options, AnalysisOptions analysis_options);
int attach(int process, const RunOptions& live, const AnalysisOptions& options);
int report(const std::vector<std::string>& names, const AnalysisOptions& options);
int top(const TopOptions& options);
int doctor(const DoctorOptions& options);
// Replaces the process. The arguments end with a null pointer, and the first is the command's name.
int selftest(char** arguments);
// In the processes that doctor() starts under the preload.
int show_features();
int show_hook_verdict();

}  // namespace pinwatch::tool
