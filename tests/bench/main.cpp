extern "C" int run_workloads(int argc, char** argv);

int main(int argc, char** argv) { return run_workloads(argc, argv); }
