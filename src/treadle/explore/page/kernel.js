// The chosen kernel: its stages side by side, and the stepper through its trace.

const STAGE_TITLES = {
  func: "Before scheduling",
  trace: "Trace",
  scheduled: "Scheduled",
  tree: "Schedule tree",
  lowered: "Flat loops",
  source: "Source",
};

// A run of lines and its replacement, as one. A line that was only indented, or only moved, counts as unchanged.
function marked(removed, added) {
  const [old, fresh] = [removed, added].map((lines) => new Set(lines.map((text) => text.trim())));
  return [
    ...removed.filter((text) => !fresh.has(text.trim())).map((text) => ({ text, kind: "removed" })),
    ...added.map((text) => ({ text, kind: old.has(text.trim()) ? "" : "added" })),
  ];
}

// The script after `count` steps. Each line has a kind, which says what the last of those steps did to it.
function scriptAfter(unit, count) {
  let lines = unit.stages.func.text.split("\n").map((text) => ({ text }));
  for (const edits of unit.edits.slice(0, count)) {
    const before = lines.filter((line) => line.kind !== "removed").map(({ text }) => ({ text }));
    let next = 0;
    lines = edits.flatMap(([start, end, added]) => {
      const kept = before.slice(next, start);
      next = end;
      return [...kept, ...marked(before.slice(start, end).map(({ text }) => text), added)];
    });
    lines = lines.concat(before.slice(next));
  }
  return lines;
}

// A choice's value, and then its other options.
function choiceText([name, { value, options }]) {
  const [taken, ...others] = [...new Set([value, ...options].map((option) => JSON.stringify(option)))];
  return `${name} = ${taken} (or ${others.join(", ")})`;
}

class KernelView {
  constructor(report) {
    Object.assign(this, { report, isStepping: false, step: 0, shown: new Set(["func", "scheduled", "source"]) });
    const button = (text, onclick) => element("button", { onclick }, text);
    this.views = [button("Stages", () => this.setStepping(false)), button("Stepper", () => this.setStepping(true))];
    this.choices = Object.keys(STAGE_TITLES).map((stage) => button(stage, () => this.toggle(stage)));
    byId("views").append(...this.views);
    byId("stage-choices").append(...this.choices);
    byId("previous").onclick = () => this.stepTo(this.step - 1);
    byId("next").onclick = () => this.stepTo(this.step + 1);
    byId("position").oninput = (event) => this.stepTo(event.target.valueAsNumber);
    document.addEventListener("keydown", (event) => {
      const move = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
      if (!move || !this.isStepping || event.altKey || event.target.matches("input")) return;
      event.preventDefault();
      this.stepTo(this.step + move);
    });
  }

  show(kernel) {
    Object.assign(this, { unit: this.report.units[kernel.unit], step: 0 });
    const twins = this.report.kernels.filter((other) => other.unit === kernel.unit);
    byId("kernel-name").textContent = kernel.name;
    fillFacts(byId("kernel-facts"), [
      ["schedule", kernel.origin],
      ["rule", kernel.rule],
      ...kernel.warnings.map((text) => ["warning", text]),
      ["choices", Object.entries(kernel.choices).map(choiceText).join("; ")],
      ["time", kernel.seconds && `${milliseconds(kernel.seconds)} ms`],
      ["of peak", kernel.least && `${percent(ofRoof(kernel))}, limited by ${kernel.limit}`],
      ["code", twins.length > 1 && `that of ${twins[0].name}, shared by ${twins.length} kernels`],
      ["operators", kernel.ops.join(", ")],
      ["source nodes", kernel.nodes.join(", ")],
    ]);
    this.setStepping(this.isStepping);
  }

  setStepping(isStepping) {
    this.isStepping = isStepping;
    this.views.forEach((view, position) => view.setAttribute("aria-pressed", Boolean(position) === isStepping));
    byId("stepper").hidden = !isStepping;
    byId("stages").hidden = isStepping;
    byId("stage-choices").style.visibility = isStepping ? "hidden" : "";
    if (isStepping) this.drawSteps();
    else this.drawStages();
  }

  toggle(stage) {
    if (!this.shown.delete(stage)) this.shown.add(stage);
    this.drawStages();
  }

  drawStages() {
    for (const choice of this.choices) choice.setAttribute("aria-pressed", this.shown.has(choice.textContent));
    const panes = Object.entries(STAGE_TITLES).filter(([stage]) => this.shown.has(stage));
    byId("stages").replaceChildren(
      ...panes.map(([stage, title]) => {
        const { text, language } = this.unit.stages[stage];
        return element("div", { class: "pane", "data-stage": stage }, element("h3", {}, title), codeView(text, language));
      }),
    );
  }

  // The trace's first line is its `def`, which stands for the function before any step.
  drawSteps() {
    const lines = ["def apply_trace(sch):", ...this.unit.steps.map((text) => `    ${text}`)];
    byId("steps").replaceChildren(
      ...lines.map((text, step) => {
        const line = codeLine(text, "python", this.unit.edits[step - 1]?.length === 0 ? "idle" : "");
        return filled(line, { onclick: () => this.stepTo(step) }, []);
      }),
    );
    byId("position").max = this.unit.edits.length;
    this.stepTo(this.step);
  }

  stepTo(wanted) {
    const count = this.unit.edits.length;
    const step = (this.step = byId("position").value = Math.max(0, Math.min(wanted, count)));
    byId("previous").disabled = step === 0;
    byId("next").disabled = step === count;
    const idle = step && !this.unit.edits[step - 1].length ? ", which changes nothing" : "";
    byId("step-title").textContent = step ? `After step ${step} of ${count}${idle}` : `Before the trace's ${count} steps`;
    markChosen(byId("steps"), byId("steps").children[step]);
    byId("steps").children[step].scrollIntoView({ block: "nearest", inline: "start" });
    const code = byId("step-code");
    code.replaceChildren(...scriptAfter(this.unit, step).map(({ text, kind }) => codeLine(text, "python", kind)));
    const changes = [...code.querySelectorAll(".added, .removed")];
    const first = changes.find((line) => !line.textContent.includes("T.func_attr")) ?? changes[0];
    if (first) code.scrollTop = first.offsetTop - 3 * first.offsetHeight;
  }
}

