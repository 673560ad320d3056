#include "backends/cpu/formulas/generated_loop.h"

#include <xbyak/xbyak.h>

#include <algorithm>
#include <bit>
#include <cstddef>
#include <map>
#include <variant>

#include "backends/cpu/x86/register_file.h"
#include "core/check.h"

namespace restride::cpu {
namespace x86 {
namespace {

void work_off(PrefetchPipeline& pipeline) { pipeline.advance(0); }

/// Vector registers from the top: two temporaries, the totals, and with AVX-512 some constants.
/// The stack has a vector for each array, which holds a uniform one's value, and then the spills.
class LoopWriter : public Xbyak::CodeGenerator {
 public:
  explicit LoopWriter(const VectorCode& code)
      : CodeGenerator(Xbyak::DEFAULT_MAX_CODE_SIZE, Xbyak::AutoGrow),
        code_(code),
        is_wide_(code.vector_bytes == 64),
        bytes_(static_cast<int>(code.vector_bytes)),
        lanes_(bytes_ / 4),
        free_registers_(is_wide_ ? 30 : 14),
        temporary_(vector(free_registers_)),
        second_temporary_(vector(free_registers_ + 1)) {
    for (int i = 0; i < std::ssize(code.stores); ++i) {
      if (role_of(code.stores[i].array) == Role::kOnePerRow) totals_[i] = --free_registers_;
    }
    const Body body = body_of(code, Stride::kTwoVectors);
    for (const Operation& operation : body) {
      if (operation.kind == Kind::kBias) keep_in_registers({0x7FFF, 0x10000, 0x8000});
    }
    for (const Operation& operation : body) {
      if (operation.kind == Kind::kStep && operation.is_invariant())
        keep_in_registers({operation.step.immediate});
    }
    write_function(body);
    readyRE();
  }

  /// UBSan reads what is before a function that is called through a pointer.
  static constexpr size_t kEntry = 64;

 private:
  using Op = VectorCode::Op;
  using Role = VectorCode::Array::Role;
  using Kind = Operation::Kind;
  using Vector = Xbyak::Xmm;
  /// A register or an address.
  struct Source {
    std::variant<Vector, Xbyak::Address> place;
    const Xbyak::Operand& operator*() const {
      return std::visit([](const auto& own) -> const Xbyak::Operand& { return own; }, place);
    }
  };
  static constexpr auto kUnordered = static_cast<uint8_t>(VectorCode::Predicate::kUnordered);

  Role role_of(int array) const { return code_.arrays[array].role; }
  Vector vector(int number, int bytes = 0) const {
    bytes = bytes > 0 ? bytes : bytes_;
    if (bytes == 16) return Xbyak::Xmm(number);
    return bytes == 64 ? Vector(Xbyak::Zmm(number)) : Vector(Xbyak::Ymm(number));
  }
  Xbyak::Address slot(int number) const { return ptr[rsp + static_cast<size_t>(number) * bytes_]; }
  Xbyak::Address table_entry(int array, size_t field = 0) const {
    return qword[arrays_ + array * sizeof(Rows) + field];
  }

  void keep_in_registers(std::initializer_list<uint32_t> constants) {
    constexpr int kLeastFree = 12;
    for (const uint32_t bits : constants) {
      if (is_wide_ && free_registers_ > kLeastFree && !residents_.contains(bits))
        residents_[bits] = --free_registers_;
    }
  }

  Xbyak::Address pooled(uint32_t bits) {
    const int number = pool_.emplace(bits, pool_.size()).first->second;
    return ptr[rip + pool_label_ + number * bytes_];
  }

  Source constant(uint32_t bits) {
    const auto found = residents_.find(bits);
    return found == residents_.end() ? Source{pooled(bits)} : Source{vector(found->second)};
  }

  void write_function(const Body& body) {
    const std::array saved = {rbx, rbp, r12, r13, r14, r15};
    Xbyak::Label frame_bytes;
    Xbyak::Label next_row;
    nop(kEntry);
    for (const Xbyak::Reg64& reg : saved) push(reg);
    mov(arrays_, rdi);
    mov(rows_, rsi);
    mov(columns_, rdx);
    mov(credit_, ptr[rcx + offsetof(PrefetchPipeline, credit)]);
    push(rcx);
    mov(rbp, rsp);
    sub(rsp, ptr[rip + frame_bytes]);
    and_(rsp, -64);
    restore_constants();
    spread(Role::kOneForAll);

    L(next_row);
    spread(Role::kOnePerRow);
    restore_pointers();
    write_row(body);
    for (int i = 0; i < std::ssize(code_.arrays); ++i) {
      if (role_of(i) == Role::kOneForAll) continue;
      mov(rax, table_entry(i, offsetof(Rows, pitch_bytes)));
      add(table_entry(i), rax);
    }
    dec(rows_);
    jnz(next_row, T_NEAR);

    mov(rsp, rbp);
    pop(rcx);
    mov(ptr[rcx + offsetof(PrefetchPipeline, credit)], credit_);
    for (size_t i = saved.size(); i-- > 0;) pop(saved[i]);
    vzeroupper();
    ret();
    write_stroke();

    L(frame_bytes);
    dq((code_.arrays.size() + num_spills_) * bytes_);
    while (getSize() % 64 != 0) db(0);
    L(lane_numbers_);
    for (int lane = 0; lane < 16; ++lane) dd(lane);
    L(pool_label_);
    std::vector<uint32_t> constants(pool_.size());
    for (const auto& [bits, number] : pool_) constants[number] = bits;
    for (const uint32_t bits : constants) {
      for (int lane = 0; lane < lanes_; ++lane) dd(bits);
    }
  }

  void write_row(const Body& body) {
    for (const auto& [store, reg] : totals_) {
      const ElementBytes identity = plan::identity_of(code_.stores[store].op, DType::kFloat32);
      vmovaps(vector(reg), pooled(std::bit_cast<std::array<uint32_t, 4>>(identity)[0]));
    }
    xor_(column_, column_);
    write_loop(body, Stride::kTwoVectors);
    write_loop(body_of(code_, Stride::kVector), Stride::kVector);
    for (const auto& [store, reg] : totals_) fold(code_.stores[store].op, reg);
    if (!is_wide_) write_loop(body_of(code_, Stride::kElement), Stride::kElement);
    for (const auto& [store, reg] : totals_) {
      mov(rax, table_entry(code_.stores[store].array));
      const Vector before = vector(temporary_.getIdx(), 16);
      vmovss(before, ptr[rax]);
      combine(code_.stores[store].op, vector(reg, 16), before);
      vmovss(ptr[rax], vector(reg, 16));
    }
  }

  void write_loop(const Body& body, Stride stride) {
    stride_ = stride;
    const int width = stride == Stride::kElement ? 1 : lanes_ * (stride == Stride::kVector ? 1 : 2);
    Xbyak::Label turn;
    Xbyak::Label test;
    jmp(test, T_NEAR);
    L(turn);
    if (is_masked()) {
      mov(rax, columns_);
      sub(rax, column_);
      vpbroadcastd(temporary_, eax);
      vpcmpgtd(left_, temporary_, ptr[rip + lane_numbers_]);
    }
    write_body(body);
    add(column_, width);
    add(credit_, width);
    js(test, T_NEAR);
    call(stroke_);
    L(test);
    lea(rax, ptr[column_ + (is_masked() ? 1 : width)]);
    cmp(rax, columns_);
    jle(turn, T_NEAR);
  }

  bool is_masked() const { return is_wide_ && stride_ == Stride::kVector; }

  /// Called between turns, where only the totals are live.
  void write_stroke() {
    L(stroke_);
    const auto saved = [&](int store) {
      return ptr[rsp + 16 + code_.stores[store].array * bytes_];
    };
    push(rax);  // aligns the stack
    for (const auto& [store, reg] : totals_) vmovaps(saved(store), vector(reg));
    mov(rdi, ptr[rbp]);
    mov(ptr[rdi + offsetof(PrefetchPipeline, credit)], credit_);
    mov(rax, reinterpret_cast<uintptr_t>(&work_off));
    vzeroupper();
    call(rax);
    mov(rdi, ptr[rbp]);
    mov(credit_, ptr[rdi + offsetof(PrefetchPipeline, credit)]);
    for (const auto& [store, reg] : totals_) vmovaps(vector(reg), saved(store));
    restore_constants();
    restore_pointers();
    pop(rax);
    ret();
  }

  void restore_constants() {
    for (const auto& [bits, reg] : residents_) vmovaps(vector(reg), pooled(bits));
    if (!is_wide_) return;
    mov(eax, 0xAAAAAAAA);
    kmovd(odd_halves_, eax);
  }

  void restore_pointers() {
    size_t count = 0;
    for (int i = 0; i < std::ssize(code_.arrays) && count < pointers_.size(); ++i) {
      if (role_of(i) != Role::kElements) continue;
      pointer_of_[i] = count;
      mov(pointers_[count++], table_entry(i));
    }
  }

  /// Fills the slots of the uniform arrays with that role.
  void spread(Role role) {
    for (const VectorCode::Step& step : code_.steps) {
      const auto array = static_cast<int>(step.immediate);
      if (step.op != Op::kLoad || role_of(array) != role) continue;
      mov(rax, table_entry(array));
      const Vector first = vector(temporary_.getIdx(), 16);
      load_element(first, code_.arrays[array].dtype, rax);
      vbroadcastss(Xbyak::Ymm(temporary_.getIdx(), temporary_.getKind(), temporary_.getBit()),
                   first);
      select(temporary_, kUnordered, temporary_, temporary_, pooled(kQuietNan), temporary_);
      vmovaps(slot(array), temporary_);
    }
  }

  Xbyak::RegExp address_of(const Operation& operation) {
    const auto size = static_cast<int>(itemsize(code_.arrays[operation.array].dtype));
    const auto found = pointer_of_.find(operation.array);
    if (found == pointer_of_.end()) mov(rax, table_entry(operation.array));
    return (found == pointer_of_.end() ? rax : pointers_[found->second]) + column_ * size +
           static_cast<size_t>(operation.vector) * lanes_ * size;
  }

  void load_element(const Vector& to, DType dtype, const Xbyak::RegExp& from) {
    if (dtype == DType::kFloat32) return vmovss(to, ptr[from]);
    dtype == DType::kBool ? movzx(eax, byte[from]) : movzx(eax, word[from]);
    if (dtype != DType::kFloat16) shl(eax, dtype == DType::kBool ? 23 : 16);
    vmovd(to, eax);
    if (dtype == DType::kFloat16) vcvtph2ps(to, to);
  }

  void load(const Vector& to, const Operation& operation) {
    const DType dtype = code_.arrays[operation.array].dtype;
    const Xbyak::RegExp from = address_of(operation);
    if (stride_ == Stride::kElement) return load_element(vector(to.getIdx(), 16), dtype, from);
    const Vector lanes = is_masked() ? to | left_ | T_z : to;
    if (dtype == DType::kFloat32 || operation.kind == Kind::kLoadPairs)
      return vmovups(lanes, ptr[from]);
    if (dtype == DType::kFloat16) return vcvtph2ps(lanes, ptr[from]);
    dtype == DType::kBool ? vpmovzxbd(lanes, ptr[from]) : vpmovzxwd(lanes, ptr[from]);
    vpslld(to, to, dtype == DType::kBool ? 23 : 16);
  }

  void store(const Vector& value, const Operation& operation) {
    constexpr uint8_t kToNearest = 0;
    const DType dtype = code_.arrays[operation.array].dtype;
    const Xbyak::Address whole = ptr[address_of(operation)];
    const Xbyak::Address to = is_masked() ? whole | left_ : whole;
    const Vector first = vector(value.getIdx(), 16);
    const Vector packed = vector(temporary_.getIdx(), 16);
    if (dtype == DType::kFloat32) {
      stride_ == Stride::kElement ? vmovss(to, first) : vmovups(to, value);
    } else if (stride_ == Stride::kElement) {
      if (dtype == DType::kFloat16) vcvtps2ph(packed, first, kToNearest);
      vpextrw(to, dtype == DType::kFloat16 ? packed : first, 0);
    } else if (dtype == DType::kFloat16) {
      vcvtps2ph(to, value, kToNearest);
    } else if (is_wide_) {
      vpmovdw(to, value);
    } else {
      vextracti128(packed, Xbyak::Ymm(value.getIdx()), 1);
      vpackusdw(packed, first, packed);
      vmovups(to, packed);
    }
  }

  void select(const Vector& to, uint8_t predicate, const Vector& a, const Xbyak::Operand& b,
              const Xbyak::Operand& yes, const Vector& no) {
    if (is_wide_) {
      vcmpps(condition_, a, b, predicate);
      vblendmps(to | condition_, no, yes);
    } else {
      const Vector mask = vector(second_temporary_.getIdx(), static_cast<int>(to.getBit()) / 8);
      vcmpps(mask, a, b, predicate);
      vblendvps(to, no, yes, mask);
    }
  }

  void combine(Pointwise op, const Vector& total, const Vector& term) {
    if (op == Pointwise::kAdd) return vaddps(total, total, term);
    op == Pointwise::kMinimum ? vminps(total, term, total) : vmaxps(total, term, total);
    select(total, kUnordered, term, term, term, total);
  }

  void accumulate(const Vector& term, int store) {
    const Vector total = vector(totals_.at(store));
    if (!is_masked()) return combine(code_.stores[store].op, total, term);
    vmovaps(temporary_, total);
    combine(code_.stores[store].op, temporary_, term);
    vmovaps(total | left_, temporary_);
  }

  /// Leaves the total of all lanes in the first.
  void fold(Pointwise op, int reg) {
    const int other = temporary_.getIdx();
    if (is_wide_) {
      vextractf32x8(Xbyak::Ymm(other), Xbyak::Zmm(reg), 1);
      combine(op, vector(reg, 32), vector(other, 32));
    }
    is_wide_ ? vextractf32x4(Xbyak::Xmm(other), Xbyak::Ymm(reg), 1)
             : vextractf128(Xbyak::Xmm(other), Xbyak::Ymm(reg), 1);
    combine(op, vector(reg, 16), vector(other, 16));
    for (const uint8_t order : {0x4E, 0xB1}) {
      vpermilps(vector(other, 16), vector(reg, 16), order);
      combine(op, vector(reg, 16), vector(other, 16));
    }
  }

  void bias(const Vector& to, const Vector& x) {
    if (is_wide_) {
      vptestmd(condition_, x, *constant(0x10000));
      vmovaps(temporary_, x);
      vpaddd(to, x, *constant(0x7FFF));
      vpaddd(to | condition_, temporary_, *constant(0x8000));
    } else {
      vpsrld(temporary_, x, 16);
      vandps(temporary_, temporary_, *constant(1));
      vpaddd(to, x, *constant(0x7FFF));
      vpaddd(to, to, temporary_);
    }
  }

  void write_body(const Body& body) {
    const auto spilled = [&](int number) {
      return slot(static_cast<int>(code_.arrays.size()) + number);
    };
    RegisterFile file(body, free_registers_,
                      [&](int reg, int number) { vmovaps(spilled(number), vector(reg)); });
    const auto source = [&](int value) {
      if (file.register_of(value) >= 0) return Source{vector(file.register_of(value))};
      if (!body[value].is_invariant()) return Source{spilled(file.slot_of(value))};
      return body[value].kind == Kind::kUniform ? Source{slot(body[value].array)}
                                                : constant(body[value].step.immediate);
    };
    const auto in_register = [&](int value) {
      const Source from = source(value);
      if (const Vector* const reg = std::get_if<Vector>(&from.place)) return *reg;
      const Vector reg = vector(file.take(value));
      vmovaps(reg, *from);
      return reg;
    };
    for (int i = 0; i < std::ssize(body); ++i) {
      const Operation& operation = body[i];
      if (operation.is_invariant()) continue;
      file.begin(i);
      const std::array<int, 4>& args = operation.step.args;
      if (operation.kind == Kind::kLoad || operation.kind == Kind::kLoadPairs) {
        load(vector(file.take(i)), operation);
      } else if (operation.kind == Kind::kStore) {
        store(in_register(args[0]), operation);
      } else if (operation.kind == Kind::kAccumulate) {
        accumulate(in_register(args[0]), operation.array);
      } else if (operation.kind == Kind::kStorePairs) {
        const std::array halves = {in_register(args[0]), in_register(args[1])};
        is_wide_ ? vpblendmw(temporary_ | odd_halves_, halves[0], halves[1])
                 : vpblendw(temporary_, halves[0], halves[1], 0xAA);
        vmovups(ptr[address_of(operation)], temporary_);
      } else if (operation.step.op == Op::kMulAdd) {
        const Vector b = in_register(args[1]);
        const Vector to = vector(file.reuse(std::span(args).first(1)));
        if (file.register_of(args[0]) != to.getIdx()) vmovaps(to, *source(args[0]));
        vfmadd213ps(to, b, *source(args[2]));
      } else if (operation.step.op == Op::kSelect) {
        const std::array own = {in_register(args[0]), in_register(args[3])};
        const Vector to = vector(file.reuse(args));
        select(to, operation.step.immediate, own[0], *source(args[1]), *source(args[2]), own[1]);
      } else {
        const Vector a = in_register(args[0]);
        const Vector to = vector(file.reuse(args));
        compute(operation, to, a, *source(args[args[1] < 0 ? 0 : 1]));
      }
    }
    num_spills_ = std::max(num_spills_, file.num_slots());
  }

  void compute(const Operation& operation, const Vector& to, const Vector& a,
               const Xbyak::Operand& b) {
    if (operation.kind == Kind::kBias) return bias(to, a);
    if (operation.kind == Kind::kShiftRight) return vpsrld(to, a, 16);
    switch (operation.step.op) {
      case Op::kAdd:
        return vaddps(to, a, b);
      case Op::kSub:
        return vsubps(to, a, b);
      case Op::kMul:
        return vmulps(to, a, b);
      case Op::kDiv:
        return vdivps(to, a, b);
      case Op::kMin:
        return vminps(to, a, b);
      case Op::kMax:
        return vmaxps(to, a, b);
      case Op::kAnd:
        return vandps(to, a, b);
      case Op::kOr:
        return vorps(to, a, b);
      case Op::kXor:
        return vxorps(to, a, b);
      case Op::kSqrt:
        return vsqrtps(to, a);
      case Op::kShiftLeft:
        return vpslld(to, a, operation.step.immediate);
      case Op::kScale:
        return vscalefps(to, a, b);
      default:  // to float16 and back
        vcvtps2ph(vector(to.getIdx(), bytes_ / 2), a, 0);
        return vcvtph2ps(to, vector(to.getIdx(), bytes_ / 2));
    }
  }

  const VectorCode& code_;  // only while it is written
  bool is_wide_;
  int bytes_;
  int lanes_;
  int free_registers_;
  int num_spills_ = 0;
  Stride stride_ = Stride::kTwoVectors;
  std::map<int, int> totals_;          // by store, the register
  std::map<uint32_t, int> residents_;  // by a constant's bits, the register
  std::map<uint32_t, int> pool_;       // the same, its place after the code
  std::map<int, size_t> pointer_of_;   // by array, among `pointers_`
  Xbyak::Label pool_label_;
  Xbyak::Label lane_numbers_;
  Xbyak::Label stroke_;

  // These outlive a call. rbp points at the pipeline's address.
  const Xbyak::Reg64 arrays_ = rbx;
  const Xbyak::Reg64 rows_ = r12;
  const Xbyak::Reg64 columns_ = r13;
  const Xbyak::Reg64 column_ = r14;
  const Xbyak::Reg64 credit_ = r15;
  const std::array<Xbyak::Reg64, 8> pointers_ = {rcx, rdx, rsi, rdi, r8, r9, r10, r11};
  const Vector temporary_;
  const Vector second_temporary_;
  const Xbyak::Opmask condition_ = k1;
  const Xbyak::Opmask left_ = k2;  // the lanes of a row's last vector
  const Xbyak::Opmask odd_halves_ = k3;
};

}  // namespace
}  // namespace x86

bool generates_loops(const Kernels& kernels) {
  static const bool kMayRunCode =
      Xbyak::CodeGenerator(1, Xbyak::DontSetProtectRWE).setProtectModeRE(false);
  return kernels.vector_bytes >= 32 && kMayRunCode;
}

GeneratedLoop generate_loop(const VectorCode& code) {
  constexpr size_t kMostKept = 256;
  thread_local std::map<VectorCode, GeneratedLoop> kept;
  if (const auto found = kept.find(code); found != kept.end()) return found->second;
  if (kept.size() == kMostKept) kept.clear();
  try {
    auto writer = std::make_shared<const x86::LoopWriter>(code);
    const auto run =
        reinterpret_cast<LoopFn>(writer->getCode<uint8_t*>() + x86::LoopWriter::kEntry);
    return kept[code] = {run, std::move(writer)};
  } catch (const Xbyak::Error& error) {
    fail<Error>("cannot generate a formula's loop: {}", error.what());
  }
}

}  // namespace restride::cpu
