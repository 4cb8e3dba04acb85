// As much of ONNX Runtime's C API as the sample needs. An app would use the package Microsoft.ML.OnnxRuntime instead.
using System.Runtime.InteropServices;

sealed unsafe class OnnxRuntime : IDisposable
{
    // Places in OrtApi, which never change.
    enum Api
    {
        GetErrorMessage = 2,
        CreateEnv = 3,
        CreateSession = 7,
        Run = 9,
        CreateSessionOptions = 10,
        CreateTensorWithDataAsOrtValue = 49,
        GetTensorMutableData = 51,
        GetTensorShapeElementCount = 64,
        GetTensorTypeAndShape = 65,
        CreateCpuMemoryInfo = 69,
        ReleaseEnv = 92,
        ReleaseStatus = 93,
        ReleaseMemoryInfo = 94,
        ReleaseSession = 95,
        ReleaseValue = 96,
        ReleaseTensorTypeAndShapeInfo = 99,
        ReleaseSessionOptions = 100,
        AddSessionConfigEntry = 130,
        RegisterExecutionProviderLibrary = 301,
        GetEpDevices = 303,
        SessionOptionsAppendExecutionProviderV2 = 304,
        EpDeviceEpName = 312,
    }

    const nint LogWarnings = 2, FloatElements = 1;

    readonly nint* api;
    readonly nint env;
    readonly Stack<Action> releases = new();

    public OnnxRuntime(string library)
    {
        var getApiBase = (delegate* unmanaged<nint*>)NativeLibrary.GetExport(NativeLibrary.Load(library), "OrtGetApiBase");
        api = ((delegate* unmanaged<uint, nint*>)getApiBase()[0])(24);
        if (api == null) throw new NotSupportedException("Kiln needs ONNX Runtime 1.24 or newer.");
        env = Make(Api.CreateEnv, Api.ReleaseEnv, LogWarnings, Text("HelloKiln"));
    }

    public void RegisterProvider(string name, string library) =>
        Check(Api.RegisterExecutionProviderLibrary, env, Text(name), FilePath(library));

    // It fails if the provider leaves any node to the CPU.
    public nint Open(string model, string provider, string optionKey, string optionValue)
    {
        nint* devices;
        nint count;
        Check(Api.GetEpDevices, env, (nint)(&devices), (nint)(&count));
        nint device = new Span<nint>(devices, (int)count).ToArray()
            .FirstOrDefault(device => Marshal.PtrToStringUTF8(Call(Api.EpDeviceEpName, device)) == provider);
        if (device == 0) throw new NotSupportedException($"{provider} offers no device.");

        nint options = Make(Api.CreateSessionOptions, Api.ReleaseSessionOptions), key = Text(optionKey), value = Text(optionValue);
        Check(Api.AddSessionConfigEntry, options, Text("session.disable_cpu_ep_fallback"), Text("1"));
        Check(Api.SessionOptionsAppendExecutionProviderV2, options, env, (nint)(&device), 1, (nint)(&key), (nint)(&value), 1);
        return Make(Api.CreateSession, Api.ReleaseSession, env, FilePath(model), options);
    }

    public float[] Run(nint session, string inputName, float[] values, string outputName)
    {
        fixed (float* data = values)
        {
            long size = values.Length;
            nint memory = Make(Api.CreateCpuMemoryInfo, Api.ReleaseMemoryInfo, 0, 0);
            nint input = Make(Api.CreateTensorWithDataAsOrtValue, Api.ReleaseValue,
                memory, (nint)data, values.Length * sizeof(float), (nint)(&size), 1, FloatElements);
            nint from = Text(inputName), to = Text(outputName);
            nint output = Make(Api.Run, Api.ReleaseValue, session, 0, (nint)(&from), (nint)(&input), 1, (nint)(&to), 1);
            nint shape = Make(Api.GetTensorTypeAndShape, Api.ReleaseTensorTypeAndShapeInfo, output);
            return new Span<float>((float*)Ask(Api.GetTensorMutableData, output), (int)Ask(Api.GetTensorShapeElementCount, shape)).ToArray();
        }
    }

    public void Dispose()
    {
        while (releases.TryPop(out Action? release)) release();
    }

    // Every parameter here is an integer or a pointer, and on x64 a function ignores any that it does not have.
    nint Call(Api function, params nint[] given)
    {
        nint[] a = [.. given, .. new nint[8 - given.Length]];
        var call = (delegate* unmanaged<nint, nint, nint, nint, nint, nint, nint, nint, nint>)api[(int)function];
        return call(a[0], a[1], a[2], a[3], a[4], a[5], a[6], a[7]);
    }

    void Check(Api function, params nint[] arguments)
    {
        nint status = Call(function, arguments);
        if (status == 0) return;
        string? message = Marshal.PtrToStringUTF8(Call(Api.GetErrorMessage, status));
        Call(Api.ReleaseStatus, status);
        throw new InvalidOperationException(message);
    }

    nint Ask(Api function, params nint[] arguments)
    {
        nint result = 0;
        Check(function, [.. arguments, (nint)(&result)]);
        return result;
    }

    nint Make(Api function, Api release, params nint[] arguments) => Own(Ask(function, arguments), made => Call(release, made));

    nint Text(string text) => Own(Marshal.StringToCoTaskMemUTF8(text), Marshal.FreeCoTaskMem);

    nint FilePath(string path) =>
        OperatingSystem.IsWindows() ? Own(Marshal.StringToCoTaskMemUni(path), Marshal.FreeCoTaskMem) : Text(path);

    nint Own(nint handle, Action<nint> release)
    {
        releases.Push(() => release(handle));
        return handle;
    }
}
