cmake_minimum_required(VERSION 3.21)
project(trainer CXX)

# Either build the core from a checkout, or find an installed one.
if(FUSED_XENT_CHECKOUT)
  add_subdirectory(${FUSED_XENT_CHECKOUT} fused_xent)
else()
  find_package(fused_xent REQUIRED)
endif()

add_executable(trainer trainer.cpp)
target_link_libraries(trainer PRIVATE fused_xent::core)
