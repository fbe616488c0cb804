cmake_minimum_required(VERSION 3.21...4.1)
file(STRINGS src/fused_xent/_version.py version_line REGEX "^__version__")
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" version "${version_line}")
project(fused_xent VERSION ${version} LANGUAGES CXX)

option(FUSED_XENT_WERROR "Treat compiler warnings as errors" OFF)

if(NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang" OR WIN32)
  message(FATAL_ERROR "The fused-xent core needs GCC or Clang on a POSIX system")
endif()
find_package(Threads REQUIRED)

function(fused_xent_configure target)
  target_compile_features(${target} PUBLIC cxx_std_17)
  target_include_directories(${target} PRIVATE cpp cpp/include)
  target_compile_options(${target} PRIVATE -Wall -Wextra $<$<BOOL:${FUSED_XENT_WERROR}>:-Werror>)
  set_target_properties(${target} PROPERTIES
    POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)
endfunction()

add_library(fused_xent_core STATIC cpp/core/dispatch.cpp cpp/core/thread_pool.cpp)
add_library(fused_xent::core ALIAS fused_xent_core)
fused_xent_configure(fused_xent_core)
target_include_directories(fused_xent_core INTERFACE
  $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/cpp/include> $<INSTALL_INTERFACE:include>)
target_link_libraries(fused_xent_core PRIVATE Threads::Threads)

# Builds the kernels into the namespace `name`, with the compiler flags that follow it.
function(fused_xent_add_instruction_set name)
  string(TOUPPER ${name} upper)
  set(target fused_xent_${name})
  add_library(${target} OBJECT cpp/kernels/kernels.cpp)
  fused_xent_configure(${target})
  target_compile_definitions(${target} PRIVATE FUSED_XENT_TARGET=${name} FUSED_XENT_${upper})
  # The kernels rely on inlining in any build type, on IEEE rules, and on placing each FMA themselves.
  target_compile_options(${target} PRIVATE
    -O3 -fno-fast-math -ffp-contract=off -fno-trapping-math ${ARGN})
  target_sources(fused_xent_core PRIVATE $<TARGET_OBJECTS:${target}>)
endfunction()

fused_xent_add_instruction_set(portable)
include(CheckCXXSymbolExists)
check_cxx_symbol_exists(__x86_64__ "" FUSED_XENT_X86)
check_cxx_symbol_exists(__aarch64__ "" FUSED_XENT_ARM)
if(FUSED_XENT_X86)
  target_compile_definitions(fused_xent_core PRIVATE FUSED_XENT_X86)
  fused_xent_add_instruction_set(avx2 -mavx2 -mfma -mf16c)
  fused_xent_add_instruction_set(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mf16c)
elseif(FUSED_XENT_ARM)
  target_compile_definitions(fused_xent_core PRIVATE FUSED_XENT_ARM)
  fused_xent_add_instruction_set(neon)
endif()

if(SKBUILD)
  find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
  find_package(pybind11 CONFIG REQUIRED)
  pybind11_add_module(_xent_core NO_EXTRAS cpp/bindings/module.cpp)
  fused_xent_configure(_xent_core)
  target_link_libraries(_xent_core PRIVATE fused_xent::core)
  install(TARGETS _xent_core DESTINATION fused_xent)
endif()
