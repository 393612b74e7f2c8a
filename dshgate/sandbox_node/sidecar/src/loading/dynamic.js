// Plugins that the model writes: the body of an async function that returns a plugin.
// dsh hides Node from such code with a vm context. Here the sandbox confines it, so nothing is hidden.
import vm from 'node:vm'
import { defineTool } from '../mending/tools.js'
import { unsupported } from '../notes.js'

const harness = Object.freeze({
  defineTool,
  registerTool: (/** @type {any} */ ctx, /** @type {unknown} */ tool) => ctx.tools.register(tool),
  handle() {
    throw unsupported('harness.handle', "it serves client code, which needs dsh's browser")
  },
})

/** @param {string} code */
function compile(code) {
  const script = new vm.Script(`(async function (harness) {\n${code}\n})`, {
    filename: 'plugin.js',
    lineOffset: -1,
  })
  // This parses the body alone, so that a stray brace cannot close the wrapper above.
  const AsyncFunction = /** @type {FunctionConstructor} */ ((async () => {}).constructor)
  AsyncFunction('harness', code)
  return script
}

/** @param {string} code */
export function checkSyntax(code) {
  try {
    compile(code)
  } catch (error) {
    // The head of the stack has the line, a caret and the message.
    throw new Error(String(/** @type {Error} */ (error).stack).split('\n    at ', 1)[0], { cause: error })
  }
}

/** @param {string} code */
export async function evaluateDynamic(code) {
  const plugin = await compile(code).runInThisContext()(harness)
  if (typeof plugin?.apply !== 'function')
    throw new Error('the code must `return` a plugin: a function, or an object with `apply(ctx)`')
  return { default: plugin }
}
