# The C core behind a pipe, for CPUs that have no Python here. See test_emulated.py.
cmake_minimum_required(VERSION 3.26...4.1)
project(vaeber_harness LANGUAGES C)

add_subdirectory(../../csrc core)
add_executable(harness harness.c)
target_compile_options(harness PRIVATE -Wall -Wextra -Werror)
target_link_libraries(harness PRIVATE vaeber_core)
