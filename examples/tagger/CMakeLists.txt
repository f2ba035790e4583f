cmake_minimum_required(VERSION 3.16)
project(tag_jets CXX)

set(MODEL_DIR "${CMAKE_CURRENT_SOURCE_DIR}/../../build" CACHE PATH "The folder that holds tagger.o and tagger.h")

# An exported model is one object file and its header. It needs nothing but the C library.
add_executable(tag_jets main.cpp "${MODEL_DIR}/tagger.o")
target_include_directories(tag_jets PRIVATE "${MODEL_DIR}")
target_compile_features(tag_jets PRIVATE cxx_std_17)
target_link_libraries(tag_jets PRIVATE m)
