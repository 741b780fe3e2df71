#include "gradwire/gradwire.h"

int main(int argc, char** argv) { return gradwire::TrainerMain(argc, argv); }
