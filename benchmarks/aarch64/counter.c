// A QEMU 10 plugin that counts the instructions executed by the guest's first thread.
//
// The guest brackets the code to measure with two getsid system calls. At the second one, the
// plugin prints one line of "address:count" pairs, one for each translation block that ran.
#include <inttypes.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>

// conda-forge's QEMU ships without qemu-plugin.h.
typedef uint64_t PluginId;
typedef void Translation;
size_t qemu_plugin_tb_n_insns(const Translation*);
uint64_t qemu_plugin_tb_vaddr(const Translation*);
void qemu_plugin_register_vcpu_tb_trans_cb(PluginId, void (*)(PluginId, Translation*));
void qemu_plugin_register_vcpu_tb_exec_cb(Translation*, void (*)(unsigned, void*), int, void*);
void qemu_plugin_register_vcpu_syscall_cb(PluginId, void*);
int qemu_plugin_version = 4;

#define GETSID_NUMBER 156
#define CALLBACK_READS_NO_REGISTERS 0

struct counter {
  struct counter* previous;
  uint64_t address;
  uint64_t instruction_count;
  uint64_t execution_count;
};

static struct counter* last_counter;
static bool is_measuring;

static void on_execution(unsigned thread_index, void* data) {
  struct counter* counter = data;
  counter->execution_count += is_measuring && thread_index == 0;
}

static void on_translation(PluginId id, Translation* translation) {
  struct counter* counter = calloc(1, sizeof *counter);
  counter->address = qemu_plugin_tb_vaddr(translation);
  counter->instruction_count = qemu_plugin_tb_n_insns(translation);
  counter->previous = __atomic_exchange_n(&last_counter, counter, __ATOMIC_SEQ_CST);
  qemu_plugin_register_vcpu_tb_exec_cb(
      translation, on_execution, CALLBACK_READS_NO_REGISTERS, counter);
}

static void print_and_reset_counters(void) {
  for (struct counter* counter = last_counter; counter; counter = counter->previous) {
    uint64_t total = counter->execution_count * counter->instruction_count;
    if (total) printf("%" PRIu64 ":%" PRIu64 " ", counter->address, total);
    counter->execution_count = 0;
  }
  putchar('\n');
  fflush(stdout);
}

static void on_system_call(PluginId id, unsigned thread_index, int64_t number) {
  if (number != GETSID_NUMBER) return;
  if (is_measuring) print_and_reset_counters();
  is_measuring = !is_measuring;
}

int qemu_plugin_install(PluginId id, const void* info, int argc, char** argv) {
  qemu_plugin_register_vcpu_syscall_cb(id, on_system_call);
  qemu_plugin_register_vcpu_tb_trans_cb(id, on_translation);
  return 0;
}
