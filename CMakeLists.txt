cmake_minimum_required(VERSION 3.26...4.1)
project(vaeber LANGUAGES C)

add_subdirectory(csrc)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.SABIModule)
include(UseCython)
cython_transpile(src/vaeber/backends/native/_core.pyx LANGUAGE C OUTPUT_VARIABLE core_source)
python_add_library(_core MODULE USE_SABI 3.11 WITH_SOABI "${core_source}")
target_link_libraries(_core PRIVATE vaeber_core)
install(TARGETS _core DESTINATION vaeber/backends/native)
